"""`lora.train_tokens`, and the stop tokens that a run adds to it."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from finetune.args import LoraArgs
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import SettingError
from model.formats.reader import WeightReader

logger = logging.getLogger(__name__)

TOKENS_AT_ONCE = 2**24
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


def train_stop_tokens(
    lora: LoraArgs, weights: WeightReader, tokenizer: Tokenizer, data: list[Source]
) -> None:
    """Adds each untrained one to `lora.train_tokens`. An adapter alone cannot teach such a token."""
    trained = token_ids_to_train(lora.train_tokens, tokenizer)
    for stop_id in tokenizer.stop_ids:
        if stop_id in trained or not any(_is_target(stop_id, source) for source in data):
            continue
        if not any(looks_untrained(weights.read(name), stop_id) for name in weights.token_tables):
            continue
        token = tokenizer.decode([stop_id])
        if weights.args.is_fallback:
            raise SettingError(
                "lora.enable",
                f"cannot teach this model its untrained stop token {token}, so it would never stop. "
                "Set it to false, or use a chat template that ends a reply with the model's own end token",
            )
        lora.train_tokens = [*lora.train_tokens, token if tokenizer.token_id(token) == stop_id else stop_id]
        logger.info(f"The model has not learnt the stop token {token}, so `lora.train_tokens` gains it")


def _is_target(token_id: int, source: Source) -> bool:
    tokens, trained = source.cached.tokens, source.cached.trained
    parts = (slice(start, start + TOKENS_AT_ONCE) for start in range(0, len(tokens), TOKENS_AT_ONCE))
    return any(np.any(trained[part] & (tokens[part] == token_id)) for part in parts)
