"""`lora.train_tokens`, and the warning that suggests it."""

import json
from collections.abc import Sequence

import torch

from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import SettingError
from model.formats.reader import WeightReader

# As a share of the row's length. `<|im_end|>` lies 0.014 from the unused rows in SmolLM2-135M,
# and 0.14 in its Instruct version, which has learnt to stop.
TWIN_DISTANCE = 0.06


def token_ids_to_train(tokens: Sequence[int | str], tokenizer: Tokenizer) -> list[int]:
    ids = set()
    for token in tokens:
        token_id = token if isinstance(token, int) else tokenizer.token_id(token)
        if token_id is None or not 0 <= token_id < tokenizer.vocab_size:
            raise SettingError(
                "lora.train_tokens",
                f"holds {token!r}, which is not one token of this vocabulary, nor the id of one",
            )
        ids.add(token_id)
    return sorted(ids)


def looks_untrained(table: torch.Tensor, token_id: int) -> bool:
    """A token that never occurred keeps a row near zero, or drifts to the same row as other unused ones."""
    row = table[token_id].float()
    norms, distances = [], []
    for chunk in table.split(4096):  # a whole table in fp32 would take gigabytes
        norms.append(chunk.float().norm(dim=1))
        distances.append((chunk.float() - row).norm(dim=1))
    twins = int((torch.cat(distances) < TWIN_DISTANCE * row.norm()).sum()) - 1
    return bool(row.norm() < 0.1 * torch.cat(norms).median()) or twins >= 2


def untrained_stop_token(weights: WeightReader, tokenizer: Tokenizer) -> int | str | None:
    """As `lora.train_tokens` takes it. An adapter leaves the head alone, so it cannot teach such a token."""
    stop_id = tokenizer.stop_ids[0]
    tables = [name for name in ("tok_embeddings.weight", "output.weight") if name in weights.shapes]
    if not any(looks_untrained(weights.read(name), stop_id) for name in tables):
        return None
    token = tokenizer.decode([stop_id])
    return token if tokenizer.token_id(token) == stop_id else stop_id


def untrained_stop_warning(
    weights: WeightReader, tokenizer: Tokenizer, trained_ids: Sequence[int]
) -> str | None:
    stop_id = tokenizer.stop_ids[0]
    spelling = None if stop_id in trained_ids else untrained_stop_token(weights, tokenizer)
    if spelling is None:
        return None
    return (
        f"The stop token {tokenizer.decode([stop_id])} looks untrained in this model, so the tuned model may "
        f"never stop. To train it, set `lora.train_tokens: {json.dumps([spelling], ensure_ascii=False)}`."
    )
