"""The `parallel` settings, fitted to the ranks at hand or refused with the choices that would work."""

from collections.abc import Mapping

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from finetune.args import ParallelArgs, require
from finetune.errors import SettingError
from finetune.ranks.degrees import Degrees
from finetune.ranks.distributed import get_device
from model.args import ModelArgs
from model.families.known import family_named
from model.storage import NF4_BLOCK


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
    if args.dp_degree:
        replicas = args.dp_degree
    elif args.dp_shards:
        replicas = max(data_ranks // args.dp_shards, 1)
    else:
        replicas = 1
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


def weight_axes(degrees: Degrees) -> dict[str, DeviceMesh]:
    return _axes(replica=degrees.replicas, fsdp=degrees.weight_shards, tp=degrees.tp)


def context_axis(degrees: Degrees) -> DeviceMesh | None:
    if degrees.cp == 1:
        return None
    return _axes(data=degrees.data_ranks, cp=degrees.cp, tp=degrees.tp)["cp"]


def _axes(**sizes: int) -> dict[str, DeviceMesh]:
    """Neighbouring ranks, which share a machine, get the last axes. Those have the most traffic."""
    sizes = {name: size for name, size in sizes.items() if size > 1}
    if not sizes:
        return {}
    mesh = init_device_mesh(get_device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return {name: mesh[name] for name in sizes}


def require_divides(key: str, degree: int, sizes: Mapping[str, int]) -> None:
    if any(size % degree for size in sizes.values()):
        listed = ", ".join(f"{size} {what}" for what, size in sizes.items())
        raise SettingError(
            f"parallel.{key}",
            f"is {degree}, but must divide the {listed}. It can be {_divisors(*sizes.values())}",
        )


def require_model_splits(args: ParallelArgs, model: ModelArgs, base_dtype: str) -> None:
    for key in ("tp_degree", "cp_degree"):
        is_possible = getattr(args, key) == 1 or key in family_named(model.family).splits
        require(
            is_possible, f"parallel.{key}", f"cannot split a {model.family} model. Use `parallel.dp_shards`"
        )
    widths = {}
    if not all(map(model.has_experts, range(model.n_layers))):
        widths["feed-forward columns"] = model.hidden_dim
    if model.moe:
        widths["columns of an expert"] = model.moe.hidden_dim
    sizes = {"key heads": model.n_kv_heads} | widths
    if base_dtype == "nf4":
        widths["attention columns"] = model.n_heads * model.head_dim
        sizes |= {f"nf4 blocks of the {what}": width // NF4_BLOCK for what, width in widths.items()}
    require_divides("tp_degree", args.tp_degree, sizes)
    require_divides("cp_degree", args.cp_degree, {"query heads on a rank": model.n_heads // args.tp_degree})
