"""Applies the `lora` and `base_dtype` settings to a model, and reads the adapter that a run starts from."""

import logging
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.args import LoraArgs
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import SettingError, did_you_mean, import_extra, require
from finetune.model.args import ModelArgs, ModelError
from finetune.model.families.family import NAME_PARTS
from finetune.model.families.known import new_network
from finetune.model.formats.adapters import read_start_weights
from finetune.model.formats.reader import WeightReader
from finetune.model.lora import LoRALinear, TrainedRows, is_projection
from finetune.model.quantised import NF4_BLOCK, QuantisedLinear, stored_as
from finetune.model.transformer import Transformer

logger = logging.getLogger(__name__)

PROJECTIONS = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")  # a Llama-style block's linear layers
SPELLINGS = {spelling: name for name in PROJECTIONS for spelling in (name, NAME_PARTS[name])}
MAX_FUSED_RANK = 64  # above it, the fused kernels do not fit some cards, and compiled blocks are faster
QUANTISED = ("float8", "nf4")
TOKENS_AT_ONCE = 2**24
# Token rows this near each other, as a share of their norm, count as equal. `<|im_end|>` lies 0.014 from
# the unused rows in SmolLM2-135M, and 0.14 in its Instruct version, which has learnt to stop.
SAME_ROW_DISTANCE = 0.06

# --- LoRA.


def projections_of(model: Any) -> dict[str, nn.Module]:
    """The layers that can take an adapter, by name, in the model of either backend."""
    if not isinstance(model, Transformer):
        return model.projections()
    modules = model.layers.named_modules(prefix="layers")
    return {name: module for name, module in modules if is_projection(name, module)}


def target_projections(
    lora: LoraArgs, has_experts: bool, present: Sequence[str] = PROJECTIONS, has_tower: bool = False
) -> set[str]:
    """Those of the `present` projections that the settings name, in Mistral's way or Hugging Face's."""
    if lora.target_modules in ([], ["all-linear"]):
        return set(present)
    key = "lora.target_modules"
    spellings = {name: name for name in present}
    for name in present:
        spellings |= {other: name for other, ours in SPELLINGS.items() if ours == SPELLINGS.get(name)}
    named = set(lora.target_modules)
    halves = {name for name in named if SPELLINGS.get(name) in ("w1", "w3")}
    if "gate_up_proj" in present and len({SPELLINGS[name] for name in halves}) == 2:
        # Together, gate and up also name the matrix that joins them.
        named = (named - (halves - spellings.keys())) | {"gate_up_proj"}
    if unknown := sorted(named - spellings.keys()):
        hint = did_you_mean(unknown[0], spellings)
        hint += " A vision tower is always frozen." if has_tower else ""
        raise SettingError(key, f"names {unknown[0]}. Choose among {', '.join(spellings)}.{hint}")
    targets = {spellings[name] for name in named}
    if has_experts and ("w1" in targets) != ("w3" in targets):
        raise SettingError(
            key, "must hold both w1 and w3 (gate and up) or neither: PEFT joins them in experts"
        )
    return targets


def targets_in(model: Any, lora: LoraArgs) -> list[str]:
    """The full names of the layers that get an adapter."""
    kinds = {name: name.rpartition(".")[2] for name in projections_of(model)}
    require(bool(kinds), "lora.enable", "finds no matrix to adapt in this model. Set it to false")
    present = list(dict.fromkeys(kinds.values()))
    targets = target_projections(lora, model.args.moe is not None, present, bool(model.args.wrapper))
    return [name for name, kind in kinds.items() if kind in targets]


def can_fuse(lora: LoraArgs, model: ModelArgs, tp_degree: int) -> bool:
    """Whether model/kernels/fused_lora.py computes these blocks."""
    if model.own_blocks or model.moe or tp_degree > 1:
        return False
    if not lora.enable or lora.dropout or lora.rank > MAX_FUSED_RANK:
        return False
    return target_projections(lora, has_experts=False) == set(PROJECTIONS)


def add_adapters(model: Any, lora: LoraArgs, token_ids: Sequence[int]) -> None:
    """Freezes the model, and adds the parameters that `lora` trains, on the meta device."""
    model.requires_grad_(False)
    wrap_in_adapters(model, targets_in(model, lora), lora.rank, lora.scaling, lora.dropout)
    if token_ids:
        for name in ["tok_embeddings"] if model.args.tied_embeddings else ["tok_embeddings", "output"]:
            with torch.device("meta"):
                setattr(model, name, TrainedRows(getattr(model, name), token_ids, model.args.dim))


def wrap_in_adapters(model: Any, names: list[str], rank: int, scaling: float, dropout: float = 0) -> None:
    wrapper = LoRALinear if isinstance(model, Transformer) else model.adapter_class
    with torch.device("meta"):
        for name in names:
            model.set_submodule(name, wrapper(model.get_submodule(name), rank, scaling, dropout))


# --- `base_dtype`, for the frozen linear layers of a model's blocks.


def check_base_dtype(kind: str, model: ModelArgs) -> None:
    if kind != "nf4":
        return
    with torch.device("meta"):
        projections = projections_of(new_network(model))
    for module in projections.values():
        width = module.get_parameter("weight").size(-1)
        problem = f"nf4 needs widths divisible by {NF4_BLOCK}, and this model has {width}. Use float8"
        require(width % NF4_BLOCK == 0, "base_dtype", problem)


def import_bitsandbytes(purpose: str) -> None:
    """Imports bitsandbytes with the `kernels` package hidden.

    On a CPU with bf16, the import would use it to ask the Hub for a kernel that is never called here.
    """
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    level = logger.level
    kernels = sys.modules.get("kernels")
    logger.setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_extra("bitsandbytes", "nf4", purpose)
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def quantise_frozen(blocks: Iterable[nn.Module], kind: str, device: torch.device) -> None:
    if kind == "nf4":
        import_bitsandbytes("`base_dtype: nf4`")
    for block in blocks:
        for name, layer in list(block.named_modules()):
            if is_projection(name, layer) and not layer.get_parameter("weight").requires_grad:
                quantised = QuantisedLinear(layer, stored_as(name, kind), device)
                if kind != "float8":  # under nf4, wk and wv are stored in FP8 but must not use FP8 matmuls
                    quantised.multiplies_in_float8 = False
                block.set_submodule(name, quantised)


# --- `lora.train_tokens`, and the stop tokens that a run adds to it.


def token_ids_to_train(tokens: Sequence[int | str], tokenizer: Tokenizer) -> list[int]:
    ids = set()
    for token in tokens:
        token_id = token if isinstance(token, int) else tokenizer.token_id(token)
        if token_id is None or not 0 <= token_id < tokenizer.vocab_size:
            problem = f"holds {token!r}, which is not one token of this vocabulary, nor the id of one"
            raise SettingError("lora.train_tokens", problem)
        ids.add(token_id)
    return sorted(ids)


def looks_untrained(table: torch.Tensor, token_id: int) -> bool:
    """A token that never occurred keeps a row near zero, or drifts to the same row as other unused ones."""
    row = table[token_id].float()
    norms, distances = [], []
    for chunk in table.split(4096):  # a whole table in fp32 would take gigabytes
        norms.append(chunk.float().norm(dim=1))
        distances.append((chunk.float() - row).norm(dim=1))
    equal_rows = int((torch.cat(distances) < SAME_ROW_DISTANCE * row.norm()).sum()) - 1
    return bool(row.norm() < 0.1 * torch.cat(norms).median()) or equal_rows >= 2


def train_stop_tokens(
    lora: LoraArgs, weights: WeightReader, tokenizer: Tokenizer, data: list[Source]
) -> None:
    """Adds each untrained stop token to `lora.train_tokens`. An adapter alone cannot teach such a token."""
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


# --- `resume.path`, if it names an adapter.


def read_adapter_file(
    path: Path, shapes: dict[str, torch.Size], model: ModelArgs, scaling: float, token_ids: list[int]
) -> dict[str, Tensor]:
    try:
        return read_start_weights(path, shapes, model, scaling, token_ids)
    except ModelError as error:
        raise SettingError("resume.path", f"cannot be used. {error}") from error
