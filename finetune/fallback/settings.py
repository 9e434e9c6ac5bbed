"""The settings that a model run by transformers cannot honour, and what it goes without."""

from collections.abc import Sequence

from torch import nn

from finetune.args import LoraArgs, TrainArgs, require
from finetune.build.adapters import target_projections
from finetune.build.hub import as_user_errors
from finetune.data.source import Source
from finetune.errors import SettingError
from model.args import ModelArgs
from model.fallback.config import position_limit
from model.fallback.network import Network

CANNOT = "is not possible for a model that transformers runs"
LACKS = "compiled blocks, fused kernels, CUDA graphs, shared prefixes or the memory plan"


def require_honoured(args: TrainArgs, model: ModelArgs) -> None:
    mends = {
        "base_dtype": (args.base_dtype, "Remove it"),
        "lora.train_tokens": (args.lora.train_tokens, "Remove it, or set `lora.enable: false`"),
        "checkpoint": (args.checkpoint == "offload", "Use true in place of `offload`"),
        "compile": (args.compile is True, "Set it to `auto`"),
        "cuda_graphs": (args.cuda_graphs is True, "Set it to `auto`"),
        "parallel.tp_degree": (args.parallel.tp_degree > 1, "Use `parallel.dp_shards`"),
        "parallel.cp_degree": (args.parallel.cp_degree > 1, "Use `parallel.dp_shards`"),
    }
    for key, (is_asked, mend) in mends.items():
        require(not is_asked, key, f"{CANNOT}. {mend}")

    with as_user_errors():
        network = Network(model)
    if args.checkpoint is True and not network.model.supports_gradient_checkpointing:
        raise SettingError("checkpoint", f"is not possible for {type(network.model).__name__}. Use `auto`")
    if args.lora.enable:
        targets_in(network, args.lora)


def targets_in(network: Network, lora: LoraArgs) -> dict[str, nn.Module]:
    projections = network.projections()
    require(bool(projections), "lora.enable", "finds no matrix to adapt in this model. Set it to false")
    last_parts = {name: name.rpartition(".")[2] for name in projections}
    targets = target_projections(lora, has_experts=False, present=list(dict.fromkeys(last_parts.values())))
    return {name: module for name, module in projections.items() if last_parts[name] in targets}


def require_positions(model: ModelArgs, sources: Sequence[Source]) -> None:
    limit = position_limit(model)
    longest = max(source.longest for source in sources)
    if limit and longest - 1 > limit:  # a sample's last token is only a target
        raise SettingError(
            "seq_len",
            f"lets in a sample of {longest} tokens, but this model has only {limit} positions. "
            f"Set it to {limit}; `batch_size` can keep the step as large",
        )
