"""What sharing costs on data with next to nothing to share: `python -m benchmarks.sharing_overhead`.

A shared machine drifts by more than the effect, so each pack is timed both ways, back to back.
"""

import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks.workloads import SMOLLM2, write_chats
from finetune.args import TrainArgs
from finetune.data.args import DataArgs
from finetune.data.batches import build_batch
from finetune.data.packing import Packer
from finetune.ranks.mesh import Parallel
from finetune.tasks.inputs import open_inputs
from finetune.tasks.supervised import LanguageTask

PACKS = 24


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = DataArgs(instruct_data=str(write_chats(Path(folder, "chats.jsonl"))))
        args = TrainArgs(data, SMOLLM2, cache_dir=folder, seq_len=512)
        task = LanguageTask(args, open_inputs(args), Parallel())
        (source,), ratios, tokens = task.inputs.datasets.train, [], {True: 0, False: 0}
        for index, pack in enumerate(islice(Packer([source], args.seq_len, args.seed), PACKS)):
            seconds = {}
            for share in (True, False) if index % 2 else (False, True):
                started = time.monotonic()
                batch = build_batch([source.sample(i) for _, i in pack], share)
                loss = task.loss(batch)
                loss.backward()
                loss.item()  # waits for a GPU
                seconds[share] = time.monotonic() - started
                tokens[share] += len(batch.x)
            ratios.append(seconds[True] / seconds[False])
    low, middle, high = statistics.quantiles(ratios, n=4)
    print(f"Sharing on computes {tokens[True] / tokens[False]:.1%} of the tokens.")
    print(f"It takes {middle:.3f} of the time, with quartiles {low:.3f} and {high:.3f} over {PACKS} packs.")


if __name__ == "__main__":
    main()
