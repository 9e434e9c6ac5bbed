"""What a language run's inputs hold, by which other machines and later starts know them again."""

from finetune.build.fingerprint import BASE, TOWERS, base_digest, sum_of, tensor_sums
from finetune.data.accounts import TRAINING_DATA
from finetune.data.order import ORDER_VERSION
from finetune.language.inputs import Inputs
from finetune.ranks.distributed import from_all_ranks, get_rank, get_world_size, require_same_inputs, together
from model.formats.reader import WeightReader
from model.formats.stored import load_as_declared


def require_same_on_all_ranks(inputs: Inputs) -> None:
    eval_rows = [len(source.sizes) for source in inputs.datasets.eval]
    require_same_inputs((inputs.model_source.commit, inputs.datasets.fingerprint, eval_rows))


def base_fingerprints(base: WeightReader) -> dict[str, str]:
    """Call it on every rank: they share the reading."""
    own = slice(get_rank(), None, get_world_size())
    with together():
        own_sums = tensor_sums(base, sorted(base.shapes)[own])
        own_carried = {key: sum_of(load_as_declared(base.carried[key])) for key in sorted(base.carried)[own]}

    def gathered(part: dict[str, int]) -> dict[str, int]:
        return {name: value for each in from_all_ranks(part) for name, value in each.items()}

    towers = sum(gathered(own_carried).values())  # whatever their names, which differ between layouts
    return {BASE: base_digest(base.args, gathered(own_sums)), TOWERS: str(towers)}


def fingerprints_of(base: WeightReader, data_fingerprint: str) -> dict[str, str]:
    return base_fingerprints(base) | {
        TRAINING_DATA: data_fingerprint,
        "order in which this release draws samples": str(ORDER_VERSION),
    }
