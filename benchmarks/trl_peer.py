"""TRL's DPOTrainer on our very tokens, in about as many steps, with our adapter shape and dtype."""

import gc
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from benchmarks.peers import load_peer
from finetune.args import TrainArgs
from finetune.data.packing import plan_steps
from finetune.data.types import Group
from finetune.ranks.group import get_device
from finetune.ranks.hardware import resolve_dtype
from finetune.ranks.memory import memory_in_use
from finetune.tasks.inputs import open_inputs


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()


class TimedTrainer(DPOTrainer):
    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset  # it has its tokens already

    def _precompute_ref_logps(self, *given: Any) -> Dataset:
        began = now()
        dataset = super()._precompute_ref_logps(*given)
        self.reference_seconds = now() - began
        return dataset


def row_of(pair: Group) -> dict[str, list[int]]:
    (chosen,), (rejected,) = pair.answers
    start = chosen.trained.argmax()
    parts = {
        "prompt": chosen.tokens[:start],
        "chosen": chosen.tokens[start:],
        "rejected": rejected.tokens[start:],
    }
    return {f"{name}_ids": tokens.tolist() for name, tokens in parts.items()}


def train_trl(args: TrainArgs, precomputes: bool, pair_by_pair: bool) -> None:
    """Leaves one row of metrics, for the whole run."""
    device = get_device()
    dtype = resolve_dtype(args.param_dtype, device)
    inputs = open_inputs(args)
    inputs.model_source.open_weights()  # fetches them, if they are on the Hub
    folder = inputs.model_source.folder
    (source,) = inputs.datasets.train
    rows = [row_of(source.group(index)) for index in range(len(source.sizes))]
    pairs = round(len(rows) * args.epochs)
    per_step = min(-(-pairs // plan_steps(args, [source]).total_steps), len(rows))
    config = DPOConfig(
        args.run_dir,
        beta=args.preference.beta,
        precompute_ref_log_probs=precomputes,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=1 if pair_by_pair else per_step,
        gradient_accumulation_steps=per_step if pair_by_pair else 1,
        learning_rate=args.optim.lr,
        max_length=None,
        gradient_checkpointing=False,
        use_cpu=device.type == "cpu",
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        save_strategy="no",
        report_to=[],
    )

    def timed_run(rows: list[dict[str, list[int]]]) -> float:
        model = load_peer("TRL", args, folder, dtype)
        given = {
            "train_dataset": Dataset.from_list(rows),
            "processing_class": AutoTokenizer.from_pretrained(folder),
        }
        trainer = TimedTrainer(model, args=config, **given)
        began = now()
        trainer.train()
        return trainer.reference_seconds + now() - began

    if device.type == "cuda":  # its kernels are compiled and tuned outside the timing, as ours are
        timed_run(rows[:per_step])
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    row = {"pairs": pairs, "seconds": timed_run(rows), "peak_allocated_mem": memory_in_use(device)[1] / 2**30}
    Path(args.run_dir).mkdir(exist_ok=True)
    (Path(args.run_dir) / "metrics.train.jsonl").write_text(json.dumps(row) + "\n")
