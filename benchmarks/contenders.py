"""One contender trains on one settings file, in a process of its own, and leaves what it measured.

Usage: python -m benchmarks.contenders NAME CONFIG RESULT.json [GIB]

Ours is the real loop. A peer gets the same samples in the same steps, already tokenised, with no
padding, and the same adapter shape, optimizer and schedule.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from finetune.args import TrainArgs
from finetune.config import load_config
from finetune.data.order import Packer
from finetune.data.types import Sample
from finetune.distributed import get_device
from finetune.hardware import memory_in_use, resolve_dtype
from finetune.schedule import learning_rate
from finetune.setup import open_inputs

PEERS = {
    "transformers + PEFT": "peft",
    "Liger": "liger_kernel",
    "Unsloth": "unsloth",
}  # and what each imports
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Row = dict[str, float]  # of one step: tokens, wps, loss, grad_norm, peak_allocated_mem


@dataclass
class Measured:
    rows: list[Row]
    speed: float  # tokens a second in the median step, so that one which compiles does not count
    peak: float  # GiB
    estimate: str  # of the peak, from our log


def measure(name: str, args: TrainArgs, warm_up: int, gib: float = 0) -> Measured | str:
    """The measurement, or why there is none."""
    folder = Path(args.run_dir)
    folder.mkdir(parents=True)
    config, result = folder / "config.yaml", folder / "result.json"
    config.write_text(yaml.safe_dump(asdict(args)))
    command = [sys.executable, "-m", "benchmarks.contenders", name, str(config), str(result), str(gib)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    if process.returncode:
        print(process.stderr[-3000:], file=sys.stderr)
        return "out of memory" if "out of memory" in process.stderr.lower() else "failed"
    rows = json.loads(result.read_text())
    # On a CPU the peak is the whole process's, which the estimate of tensors does not describe.
    estimate = re.search(r"will peak near (\S+)", process.stdout) if torch.cuda.is_available() else None
    speed = float(np.median([row["wps"] for row in rows[warm_up:]]))
    return Measured(rows, speed, rows[-1]["peak_allocated_mem"], estimate[1] if estimate else "")


def table_row(labels: list[str], result: Measured | str, reference: Measured | None) -> str:
    if isinstance(result, str):
        return f"| {' | '.join(labels)} | {result} |"
    first, last = result.rows[0], result.rows[-1]
    cells = [
        f"{result.speed:,.0f}",
        f"{result.speed / reference.speed:.2f}" if reference else "",
        f"{result.peak:.2f}",
        f"{result.peak / reference.peak:.2f}" if reference else "",
        f"{first['loss']:.3f} to {last['loss']:.3f}",
        f"{last['grad_norm']:.3f}",
    ]
    return f"| {' | '.join([*labels, *cells, result.estimate])} |"


def _ours(args: TrainArgs) -> list[Row]:
    from train import _train

    with ExitStack() as exit_stack:
        _train(args, exit_stack)
    return [
        json.loads(line) for line in (Path(args.run_dir) / "metrics.train.jsonl").read_text().splitlines()
    ]


def _peer_model(name: str, args: TrainArgs, folder: Path) -> Any:
    dtype, recompute = resolve_dtype(args.param_dtype, get_device()), args.checkpoint is True
    lora = {
        "r": args.lora.rank,
        "lora_alpha": int(args.lora.rank * args.lora.scaling),
        "target_modules": PROJECTIONS,
    }
    if name == "Unsloth":
        from unsloth import FastLanguageModel

        how = {"use_gradient_checkpointing": "unsloth" if recompute else False}
        model, _ = FastLanguageModel.from_pretrained(
            str(folder), max_seq_length=args.seq_len, dtype=dtype, load_in_4bit=False, **how
        )
        return FastLanguageModel.get_peft_model(model, lora_dropout=0, **lora, **how)

    from peft import LoraConfig, get_peft_model

    if name == "Liger":
        from liger_kernel.transformers import AutoLigerKernelForCausalLM as Loader
    else:
        from transformers import AutoModelForCausalLM as Loader
    model = Loader.from_pretrained(folder, dtype=dtype, device_map=get_device())
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))


def _peer_batch(samples: list[Sample]) -> dict[str, torch.Tensor]:
    """Rows of one length are a plain batch; others are joined, with positions that start again."""
    ids = [sample.tokens.astype(np.int64) for sample in samples]
    columns = {
        "input_ids": ids,
        "labels": [np.where(sample.trained, row, -100) for sample, row in zip(samples, ids, strict=True)],
    }
    if len(set(map(len, ids))) > 1:
        columns["position_ids"] = [np.arange(len(row)) for row in ids]
        columns = {key: [np.concatenate(rows)] for key, rows in columns.items()}
    return {key: torch.from_numpy(np.stack(rows)).to(get_device()) for key, rows in columns.items()}


def _peer(name: str, args: TrainArgs) -> list[Row]:
    inputs = open_inputs(args)
    inputs.model_source.open_weights()
    model = _peer_model(name, args, inputs.model_source.folder).train()
    params = [param for param in model.parameters() if param.requires_grad]
    optim, sources, total_steps = args.optim, inputs.datasets.train, args.max_steps or 0
    optimizer = torch.optim.AdamW(params, betas=(0.9, 0.95), weight_decay=optim.weight_decay, fused=True)
    packer, rows = Packer(sources, args.seq_len, args.seed), []
    for step in range(1, total_steps + 1):
        groups = [
            [sources[source].sample(i) for pack in islice(packer, args.batch_size) for source, i in pack]
            for _ in range(args.num_microbatches)
        ]
        samples, batches = sum(groups, []), [_peer_batch(group) for group in groups]
        count = sum(int(sample.trained.sum()) for sample in samples)
        started, loss = time.monotonic(), torch.zeros((), device=get_device())
        for batch in batches:
            batch_loss = model(**batch, use_cache=False, num_items_in_batch=count).loss
            batch_loss.backward()
            loss += batch_loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(params, args.max_norm)
        optimizer.param_groups[0]["lr"] = learning_rate(optim, step, total_steps)
        optimizer.step()
        optimizer.zero_grad()
        row = {"loss": loss.item(), "grad_norm": norm.item()}  # waits for the device
        tokens = sum(len(sample.tokens) - 1 for sample in samples)
        peak = memory_in_use(get_device())[1] / 2**30
        rows.append(
            row | {"tokens": tokens, "wps": tokens / (time.monotonic() - started), "peak_allocated_mem": peak}
        )
    return rows


def main(name: str, config: str, result: str, gib: str = "0") -> None:
    if name == "Unsloth":
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    if float(gib):
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(float(gib) * 2**30 / total, 1.0))
    args = load_config(config)
    Path(result).write_text(json.dumps(_peer(name, args) if name in PEERS else _ours(args)))


if __name__ == "__main__":
    main(*sys.argv[1:])
