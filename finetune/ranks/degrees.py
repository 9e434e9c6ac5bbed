"""The `parallel` settings, fitted to the ranks at hand or refused with the choices that would work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from finetune.args import ParallelArgs
from finetune.errors import SettingError
from model.args import ModelArgs
from model.storage import NF4_BLOCK


@dataclass(frozen=True)
class Degrees:
    replicas: int = 1
    shards: int = 1
    cp: int = 1
    tp: int = 1

    @property
    def data_ranks(self) -> int:
        """How many different micro-batches run at once."""
        return self.replicas * self.shards

    @property
    def weight_shards(self) -> int:
        """Ranks that share a long pack also share the weights."""
        return self.shards * self.cp


def _divisors(*numbers: int) -> list[int]:
    return [d for d in range(1, min(numbers) + 1) if all(number % d == 0 for number in numbers)]


def fit_degrees(args: ParallelArgs, ranks: int) -> Degrees:
    data_ranks, misfit = divmod(ranks, args.tp_degree * args.cp_degree)
    if misfit:
        raise SettingError(
            "parallel.tp_degree",
            f"x `parallel.cp_degree` is {args.tp_degree * args.cp_degree}, which does not divide the {ranks} "
            f"rank(s). Their product can be {_divisors(ranks)}; or launch more ranks with torchrun",
        )
    replicas = args.dp_degree or (max(data_ranks // args.dp_shards, 1) if args.dp_shards else 1)
    shards = args.dp_shards or max(data_ranks // replicas, 1)
    if replicas * shards != data_ranks:
        choices = ", ".join(f"{count} x {data_ranks // count}" for count in _divisors(data_ranks))
        raise SettingError(
            "parallel.dp_degree",
            f"x `parallel.dp_shards` is {replicas} x {shards}, but {data_ranks} of the {ranks} rank(s) take "
            f"different data. These would work: {choices}; or launch other ranks with torchrun",
        )
    if args.local_sgd_steps and replicas == 1:
        raise SettingError(
            "parallel.local_sgd_steps", "needs replicas. Set `parallel.dp_degree` to 2 or more"
        )
    return Degrees(replicas, shards, args.cp_degree, args.tp_degree)


def require_divides(key: str, degree: int, sizes: Mapping[str, int]) -> None:
    if any(size % degree for size in sizes.values()):
        listed = ", ".join(f"{size} {what}" for what, size in sizes.items())
        raise SettingError(
            f"parallel.{key}",
            f"is {degree}, but must divide the {listed}. It can be {_divisors(*sizes.values())}",
        )


def require_model_splits(args: ParallelArgs, model: ModelArgs, base_dtype: str) -> None:
    sizes = {"key heads": model.n_kv_heads}
    if not all(map(model.has_experts, range(model.n_layers))):
        sizes["feed-forward columns"] = model.hidden_dim
    if model.moe:
        sizes["columns of an expert"] = model.moe.hidden_dim
    if base_dtype == "nf4":
        widths = sizes | {"attention columns": model.n_heads * model.head_dim}
        sizes |= {
            f"nf4 blocks of the {what}": size // NF4_BLOCK for what, size in widths.items() if "col" in what
        }
    require_divides("tp_degree", args.tp_degree, sizes)
    require_divides("cp_degree", args.cp_degree, {"query heads on a rank": model.n_heads // args.tp_degree})


def split_shape(model: ModelArgs, tp: int) -> ModelArgs:
    """The blocks as one of `tp` ranks computes them."""
    moe = model.moe and replace(model.moe, hidden_dim=model.moe.hidden_dim // tp)
    return replace(
        model,
        n_heads=model.n_heads // tp,
        n_kv_heads=model.n_kv_heads // tp,
        hidden_dim=-(-model.hidden_dim // tp),
        moe=moe,
    )
