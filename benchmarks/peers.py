"""A peer trains on our samples, in our steps, with our adapter shape, optimizer and schedule.

It gets its best case: batches that are on the device already, no mask, no padding unless a GPU's rows
differ in length, and a loop that never waits for the device.
"""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.adapters import projections_of
from finetune.data.packing import Packer
from finetune.data.types import Sample
from finetune.model.families.known import new_network
from finetune.model.formats.reader import read_args
from finetune.model.formats.tensors import hf_name
from finetune.monitoring.monitor import Moment
from finetune.optimizer import learning_rate
from finetune.ranks.group import get_device
from finetune.ranks.hardware import resolve_dtype
from finetune.ranks.memory import memory_in_use
from finetune.tasks.inputs import open_inputs

IGNORED = -100
Batch = dict[str, Tensor]


def projections_in(folder: Path) -> list[str]:
    """Hugging Face's names for all that we adapt."""
    model = read_args(folder)
    with torch.device("meta"):
        names = projections_of(new_network(model))
    return sorted({hf_name(name, model).rpartition(".")[2] for name in names})


def load_peer(name: str, args: TrainArgs, folder: Path, dtype: torch.dtype) -> Any:
    recompute = args.checkpoint is True
    lora = {
        "r": args.lora.rank,
        "lora_alpha": int(args.lora.rank * args.lora.scaling),
        "target_modules": projections_in(folder),
    }
    if name == "Unsloth":
        from unsloth import FastLanguageModel

        how = {"use_gradient_checkpointing": "unsloth" if recompute else False}
        longest = args.seq_len + 1  # with a row's last token. Unsloth cuts off what is longer
        model, _ = FastLanguageModel.from_pretrained(
            str(folder), max_seq_length=longest, dtype=dtype, load_in_4bit=False, **how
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


def labels_of(sample: Sample) -> np.ndarray:
    return np.where(sample.trained, sample.tokens, IGNORED)


def plain_batch(samples: list[Sample], row_tokens: int) -> dict[str, np.ndarray]:
    """The very tokens that our model reads: all but each row's last.

    With the last, a peer's kernels would get an awkward length such as 1,025. It loses one target a row.
    """
    lengths = {len(sample.tokens) - 1 for sample in samples}
    if lengths != {row_tokens}:
        raise ValueError(f"Every row must have {row_tokens} tokens, but there are rows of {sorted(lengths)}")
    return {
        "input_ids": np.stack([sample.tokens[:-1] for sample in samples]),
        "labels": np.stack([labels_of(sample)[:-1] for sample in samples]),
    }


def padded_batch(samples: list[Sample]) -> dict[str, np.ndarray]:
    """Padded on the right, so that causal attention needs no mask."""
    length = max(len(sample.tokens) for sample in samples)

    def padded(row: np.ndarray, filler: int) -> np.ndarray:
        return np.pad(row.astype(np.int64), (0, length - len(row)), constant_values=filler)

    return {
        "input_ids": np.stack([padded(sample.tokens, 0) for sample in samples]),
        "labels": np.stack([padded(labels_of(sample), IGNORED) for sample in samples]),
    }


def joined_batch(samples: list[Sample]) -> dict[str, np.ndarray]:
    """One long row, with positions that start again."""
    return {
        "input_ids": np.concatenate([sample.tokens for sample in samples])[None],
        "labels": np.concatenate([labels_of(sample) for sample in samples])[None],
        "position_ids": np.concatenate([np.arange(len(sample.tokens)) for sample in samples])[None],
    }


def next_step(packer: Packer, args: TrainArgs, row_tokens: int) -> tuple[list[Batch], int]:
    """A step's micro-batches, and its tokens as our loop counts them."""
    sources = packer.sources
    batches, tokens = [], 0
    for _ in range(args.num_microbatches):
        samples = [
            sources[source].sample(i) for pack in islice(packer, args.batch_size) for source, i in pack
        ]
        if row_tokens:
            arrays = plain_batch(samples, row_tokens)
        else:  # without FlashAttention's package, a GPU would compute a joined row's whole square of scores
            arrays = padded_batch(samples) if torch.cuda.is_available() else joined_batch(samples)
        batches.append({key: torch.from_numpy(rows).long().to(get_device()) for key, rows in arrays.items()})
        tokens += sum(len(sample.tokens) - 1 for sample in samples)
    targets = sum((batch["labels"][:, 1:] != IGNORED).sum() for batch in batches)
    return [batch | {"num_items_in_batch": targets} for batch in batches], tokens


def train_peer(name: str, args: TrainArgs, row_tokens: int) -> None:
    device = get_device()
    dtype = resolve_dtype(args.param_dtype, device)
    inputs = open_inputs(args)
    inputs.model_source.open_weights()  # fetches them, if they are on the Hub
    packer = Packer(inputs.datasets.train, args.seq_len, args.seed)
    steps = [next_step(packer, args, row_tokens) for _ in range(args.max_steps or 0)]

    model = load_peer(name, args, inputs.model_source.folder, dtype).train()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, betas=(0.9, 0.95), weight_decay=args.optim.weight_decay, fused=True)
    # Without autocast, PEFT would run its adapters in fp32. Unsloth's kernels cast for themselves.
    needs_autocast = dtype != torch.float32 and name != "Unsloth"

    moments, losses, norms = [Moment(device)], [], []
    for number, (batches, _) in enumerate(steps, start=1):
        loss = torch.zeros((), device=device)
        for batch in batches:
            with torch.autocast(device.type, dtype if needs_autocast else None, enabled=needs_autocast):
                batch_loss = model(**batch, use_cache=False).loss
            batch_loss.backward()
            loss += batch_loss.detach()
        losses.append(loss)
        norms.append(torch.nn.utils.clip_grad_norm_(params, args.max_norm))
        optimizer.param_groups[0]["lr"] = learning_rate(args.optim, number, len(steps))
        optimizer.step()
        optimizer.zero_grad()
        moments.append(Moment(device))

    Path(args.run_dir).mkdir()
    with (Path(args.run_dir) / "metrics.train.jsonl").open("w") as file:
        for index, (_, tokens) in enumerate(steps):
            row = {
                "step": index + 1,
                "loss": losses[index].item(),
                "grad_norm": norms[index].item(),
                "tokens": tokens,
                "wps": tokens / moments[index + 1].seconds_since(moments[index]),
                "peak_allocated_mem": memory_in_use(device)[1] / 2**30,
            }
            print(json.dumps(row), file=file)
