"""Learns how a loaded transformers model behaves by running it on a few tokens, and decodes with it.

Nothing is assumed from its name or its config. If it is sharded, every rank must run the same probes.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from .network import Network

SHORT = 13  # the default length of a probe's input, in tokens


class LogitRule(NamedTuple):
    """How the head's output x becomes logits: `y = scale * x`, then `softcap * tanh(y / softcap)`."""

    scale: float
    softcap: float | None


def probe_tokens(network: Network, count: int = SHORT) -> Tensor:
    """Fixed random token ids, (1, count), avoiding both ends of the vocabulary, where control tokens lie."""
    device = next(network.parameters()).device
    vocabulary = network.args.vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary // 8, vocabulary // 2 + 1, (1, count), generator=generator).to(device)


def are_close(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether rows of logits are the same, but for the rounding of a model in `dtype`."""
    got, wanted = (logits.float().log_softmax(-1).clamp(min=-100) for logits in (got, wanted))
    errors = (got - wanted).norm(dim=-1) / (wanted - wanted.mean(-1, keepdim=True)).norm(dim=-1)
    if dtype == torch.float32:
        return errors.max().item() < 1e-3
    return errors.median().item() < 0.05  # in 16 bits, rounding sends the odd token to another expert


def _places(tokens: Tensor, chosen: slice) -> Tensor:
    return torch.arange(tokens.size(1), device=tokens.device)[chosen]


def _sees(network: Network, tokens: Tensor, positions: Tensor | None, seeing: slice, seen: slice) -> bool:
    """Whether the logits at `seeing` depend on the tokens at `seen`. If not, the gradient is exactly 0."""
    nudges = []

    def nudge(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1]

    with network.model.get_input_embeddings().register_forward_hook(nudge), torch.enable_grad():
        logits = network(tokens, positions, _places(tokens, seeing))
        logits.float().logsumexp(-1).sum().backward()
    gradient = nudges[0].grad
    assert gradient is not None
    return bool(gradient.reshape(tokens.size(1), -1)[seen].nan_to_num().any())


def is_causal(network: Network) -> bool:
    """Whether early logits ignore later tokens. The check leaves gradients on the parameters that it used."""
    middle = SHORT // 2
    return not _sees(network, probe_tokens(network), None, seeing=slice(middle), seen=slice(middle, None))


@torch.no_grad()
def keeps_samples_apart(network: Network, dtype: torch.dtype, width: int) -> bool:
    """Whether packing is safe: a row's second sample, with positions from 0, gets the logits it has alone.

    The row is as wide as any that will be packed, since some layers mix tokens only in large blocks.
    """
    if "position_ids" not in inspect.signature(network.model.forward).parameters:
        return False
    tokens = probe_tokens(network, width)
    start = width // 3 | 1  # odd, so that the samples meet inside a block, not at its edge
    second = slice(start, None)
    positions = torch.cat([torch.arange(start), torch.arange(width - start)]).to(tokens.device)[None]
    if _sees(network, tokens, positions, seeing=second, seen=slice(start)):
        return False
    network.eval()  # no dropout
    packed = network(tokens, positions, _places(tokens, second))
    alone = network(tokens[:, second], None, _places(tokens, slice(width - start)))
    return are_close(packed, alone, dtype)


@torch.no_grad()
def logit_rule(network: Network) -> LogitRule | None:
    """Fits the logits' scale and softcap by putting known numbers in the head's output. None if none fit."""
    head = network.model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return None
    tokens = probe_tokens(network)
    tiny, huge = 2.0**-12, 2.0**24
    products = 20 * torch.randn(tokens.size(1), head.out_features, generator=torch.Generator().manual_seed(0))
    products[0] = tiny
    products[1] = huge
    products = products.to(tokens.device)
    shapes = []

    def replace_product(_: nn.Module, __: object, product: Tensor) -> Tensor:
        shapes.append(product.shape)
        return products[None].clone() if product.shape[1:] == products.shape else product

    with head.register_forward_hook(replace_product):
        logits = network(tokens, None, _places(tokens, slice(None))).float()
    if shapes != [products[None].shape] or logits.shape != products.shape:
        return None
    scale = logits[0, 0].item() / tiny
    highest = logits[1, 0].item()
    softcap = highest if highest < 0.5 * scale * huge else None
    wanted = softcap * (scale * products / softcap).tanh() if softcap else scale * products
    return LogitRule(scale, softcap) if torch.allclose(logits, wanted, rtol=1e-5, atol=1e-5) else None


# --- transformers' decoding loop, which knows each model's cache, with the caller choosing the tokens.

# From the logits (prompts, vocabulary) to each prompt's next token, or None for one that has finished.
Choose = Callable[[Tensor], list[int | None]]


@torch.no_grad()
def run_decoding(network: Network, prompts: list[list[int]], max_tokens: int, choose: Choose) -> None:
    """Runs `generate` on left-padded prompts, with `choose` picking every token."""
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

    # A blank config, so that the model's own penalties and stop tokens do not apply.
    network.model.generation_config = GenerationConfig()
    network.model.generate(
        input_ids=tokens,
        attention_mask=mask.to(device),
        generation_config=GenerationConfig(max_new_tokens=max_tokens, do_sample=False, pad_token_id=0),
        logits_processor=LogitsProcessorList([force_choice]),
        stopping_criteria=StoppingCriteriaList([lambda *_, **__: has_finished]),
    )


def ignores_padding(network: Network, dtype: torch.dtype) -> bool:
    """Whether a left-padded prompt gets the logits that it has alone. Some recurrent models take no mask."""
    long = probe_tokens(network)[0].tolist()
    short = long[len(long) // 2 :]

    def first_logits(prompts: list[list[int]]) -> Tensor:
        seen = []

        def choose(logits: Tensor) -> list[int | None]:
            seen.append(logits[0].clone())
            return [long[0]] * len(prompts)

        run_decoding(network, prompts, 2, choose)
        return torch.stack(seen)

    return are_close(first_logits([short, long]), first_logits([short]), dtype)
