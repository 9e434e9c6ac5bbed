"""Applies the `lora` settings to a model."""

from collections.abc import Sequence

from torch import nn

from finetune.args import LoraArgs
from finetune.errors import SettingError, did_you_mean
from model.args import ModelArgs
from model.families.family import NAME_PARTS
from model.lora import LoRALinear, TrainedRows, is_projection
from model.transformer import Transformer

PROJECTIONS = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")  # of the plain blocks
MAX_FUSED_RANK = 64  # above it, the kernels outgrow some cards, and compiled blocks are faster than the twins
SPELLINGS = {spelling: name for name in PROJECTIONS for spelling in (name, NAME_PARTS[name])}


def projections_of(model: Transformer) -> dict[str, nn.Module]:
    """All that can take an adapter, by name."""
    modules = model.layers.named_modules(prefix="layers")
    return {name: module for name, module in modules if is_projection(name, module)}


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def target_projections(lora: LoraArgs, has_experts: bool, present: Sequence[str] = PROJECTIONS) -> set[str]:
    """Those of the `present` projections that the settings name, in Mistral's way or Hugging Face's."""
    if lora.target_modules in ([], ["all-linear"]):
        return set(present)
    spellings = {name: name for name in present}
    for name in present:
        spellings |= {other: name for other, ours in SPELLINGS.items() if ours == SPELLINGS.get(name)}
    named = set(lora.target_modules)
    halves = {name for name in named if SPELLINGS.get(name) in ("w1", "w3")}
    if "gate_up_proj" in present and len({SPELLINGS[name] for name in halves}) == 2:
        # Together, gate and up also name the matrix that joins them.
        named = (named - (halves - spellings.keys())) | {"gate_up_proj"}
    for name in sorted(named):
        if name not in spellings:
            hint = did_you_mean(name, spellings)
            raise SettingError(
                "lora.target_modules", f"names {name}. Choose among {', '.join(spellings)}.{hint}"
            )
    targets = {spellings[name] for name in named}
    if has_experts and ("w1" in targets) != ("w3" in targets):
        raise SettingError(
            "lora.target_modules",
            "must hold both w1 and w3 (gate and up) or neither: PEFT joins them in experts",
        )
    return targets


def targets_in(model: Transformer, lora: LoraArgs) -> dict[str, nn.Module]:
    projections = projections_of(model)
    present = list(dict.fromkeys(map(_last_part, projections)))
    targets = target_projections(lora, model.args.moe is not None, present)
    return {name: module for name, module in projections.items() if _last_part(name) in targets}


def can_fuse(lora: LoraArgs, model: ModelArgs, tp_degree: int) -> bool:
    """Whether model/kernels/fused_lora.py computes these blocks."""
    if model.own_blocks or model.moe or tp_degree > 1:
        return False
    if not lora.enable or lora.dropout or lora.rank > MAX_FUSED_RANK:
        return False
    return target_projections(lora, has_experts=False) == set(PROJECTIONS)


def add_adapters(model: Transformer, lora: LoraArgs, token_ids: Sequence[int]) -> None:
    """Freezes all that the model had."""
    model.requires_grad_(False)
    for name, module in targets_in(model, lora).items():
        model.set_submodule(name, LoRALinear(module, lora.rank, lora.scaling, lora.dropout))
    if token_ids:
        for name in ["tok_embeddings"] if model.args.tied_embeddings else ["tok_embeddings", "output"]:
            setattr(model, name, TrainedRows(getattr(model, name), token_ids, model.args.dim))
