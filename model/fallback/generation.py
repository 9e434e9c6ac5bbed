"""transformers' decoding loop, which knows each model's cache, with the caller choosing the tokens."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from model.fallback.network import Network
from model.fallback.probes import are_close, probe_tokens

# From the logits (prompts, vocabulary) to each prompt's next token, or None for one that has finished.
Choose = Callable[[Tensor], list[int | None]]


@torch.no_grad()
def decode(network: Network, prompts: list[list[int]], max_tokens: int, choose: Choose) -> None:
    """Shorter prompts are padded on the left."""
    device = next(network.parameters()).device
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    has_finished = torch.zeros(len(prompts), dtype=torch.bool, device=device)

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits)
        has_finished.fill_(all(token is None for token in chosen))
        forced = torch.tensor([token or 0 for token in chosen], device=device)
        return F.one_hot(forced, logits.size(1)).to(logits.dtype)

    # A blank config, so that no penalty or stop token of the model's has a say.
    network.model.generation_config = GenerationConfig()
    network.model.generate(
        input_ids=tokens,
        attention_mask=mask.to(device),
        generation_config=GenerationConfig(max_new_tokens=max_tokens, do_sample=False, pad_token_id=0),
        logits_processor=LogitsProcessorList([force_choice]),
        stopping_criteria=StoppingCriteriaList([lambda *_, **__: has_finished]),
    )


def ignores_padding(network: Network, dtype: torch.dtype) -> bool:
    """Whether a short prompt in a batch goes on as it would alone. Some recurrent models take no mask."""
    long = probe_tokens(network)[0].tolist()
    short = long[len(long) // 2 :]

    def first_logits(prompts: list[list[int]]) -> Tensor:
        seen = []

        def choose(logits: Tensor) -> list[int | None]:
            seen.append(logits[0].clone())
            return [long[0]] * len(prompts)

        decode(network, prompts, 2, choose)
        return torch.stack(seen)

    return are_close(first_logits([short, long]), first_logits([short]), dtype)
