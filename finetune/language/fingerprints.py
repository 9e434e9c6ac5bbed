"""What a language run's inputs hold, by which other machines and later starts know them again."""

import hashlib
import json
import zlib

import torch

from finetune.data.order import ORDER_VERSION
from finetune.language.inputs import Inputs
from finetune.ranks.distributed import from_all_ranks, get_rank, get_world_size, require_same_inputs, together
from model.formats.native_writer import params_from_args
from model.formats.reader import WeightReader


def require_same_on_all_ranks(inputs: Inputs) -> None:
    eval_rows = [len(source.sizes) for source in inputs.datasets.eval]
    require_same_inputs((inputs.model_source.commit, inputs.datasets.fingerprint, eval_rows))


def fingerprints_of(base: WeightReader, data_fingerprint: str) -> dict[str, str]:
    own_sums = {}
    with together():
        for name in sorted(base.shapes)[get_rank() :: get_world_size()]:  # the ranks share the reading
            own_sums[name] = zlib.crc32(base.read(name).contiguous().view(torch.uint8).numpy().data)
    sums = {name: value for part in from_all_ranks(own_sums) for name, value in part.items()}
    described = json.dumps([params_from_args(base.args), sums], sort_keys=True)
    return {
        "base weights": hashlib.sha256(described.encode()).hexdigest(),
        "training data (its rows, weights or tokens)": data_fingerprint,
        "order in which this release draws samples": str(ORDER_VERSION),
    }
