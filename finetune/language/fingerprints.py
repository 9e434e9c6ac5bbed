"""What a language run's inputs hold, by which other machines and later starts know them again."""

from finetune.build.fingerprint import base_digest, tensor_sums
from finetune.data.order import ORDER_VERSION
from finetune.language.inputs import Inputs
from finetune.ranks.distributed import from_all_ranks, get_rank, get_world_size, require_same_inputs, together
from model.formats.reader import WeightReader


def require_same_on_all_ranks(inputs: Inputs) -> None:
    eval_rows = [len(source.sizes) for source in inputs.datasets.eval]
    require_same_inputs((inputs.model_source.commit, inputs.datasets.fingerprint, eval_rows))


def fingerprints_of(base: WeightReader, data_fingerprint: str) -> dict[str, str]:
    with together():  # the ranks share the reading
        own_sums = tensor_sums(base, sorted(base.shapes)[get_rank() :: get_world_size()])
    sums = {name: value for part in from_all_ranks(own_sums) for name, value in part.items()}
    return {
        "base weights": base_digest(base.args, sums),
        "training data (its rows, weights or tokens)": data_fingerprint,
        "order in which this release draws samples": str(ORDER_VERSION),
    }
