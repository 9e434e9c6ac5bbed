"""Applies the `lora` settings to a model."""

from collections.abc import Sequence

from finetune.args import LoraArgs
from finetune.errors import SettingError, did_you_mean
from model.args import ModelArgs
from model.families.family import NAME_PARTS
from model.lora import LoRALinear, TrainedRows
from model.transformer import Transformer

PROJECTIONS = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")
MAX_FUSED_RANK = 64  # above it, the kernels outgrow some cards, and compiled blocks are faster than the twins
SPELLINGS = {spelling: name for name in PROJECTIONS for spelling in (name, NAME_PARTS[name])}


def target_projections(lora: LoraArgs, has_experts: bool) -> set[str]:
    if lora.target_modules in ([], ["all-linear"]):
        return set(PROJECTIONS)
    for name in lora.target_modules:
        if name not in SPELLINGS:
            hint = did_you_mean(name, SPELLINGS)
            raise SettingError(
                "lora.target_modules", f"names {name}. Choose among {', '.join(SPELLINGS)}.{hint}"
            )
    targets = {SPELLINGS[name] for name in lora.target_modules}
    if has_experts and ("w1" in targets) != ("w3" in targets):
        raise SettingError(
            "lora.target_modules",
            "must hold both w1 and w3 (gate and up) or neither: PEFT joins them in experts",
        )
    return targets


def can_fuse(lora: LoraArgs, model: ModelArgs, tp_degree: int) -> bool:
    """Whether model/kernels/fused_lora.py computes these blocks."""
    if not lora.enable or lora.dropout or lora.rank > MAX_FUSED_RANK or model.moe or tp_degree > 1:
        return False
    return target_projections(lora, has_experts=False) == set(PROJECTIONS)


def add_adapters(model: Transformer, lora: LoraArgs, token_ids: Sequence[int]) -> None:
    """Freezes all that the model had."""
    model.requires_grad_(False)
    targets = target_projections(lora, model.args.moe is not None)
    for parent in list(model.layers.modules()):
        for name, child in parent.named_children():
            if name in targets:
                setattr(parent, name, LoRALinear(child, lora.rank, lora.scaling, lora.dropout))
    if token_ids:
        for name in ["tok_embeddings"] if model.args.tied_embeddings else ["tok_embeddings", "output"]:
            setattr(model, name, TrainedRows(getattr(model, name), token_ids, model.args.dim))
