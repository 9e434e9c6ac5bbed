"""Training on images beside a peer with a frozen tower, encoding included: `python -m benchmarks.images`.

Both get the example's receipts at one size, in steps of about equally many rows. Loading and compiling are
not timed. On a CPU the model is SmolVLM-256M. On a card it has Gemma 3 4B's shape, and the peer is Unsloth.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.jobs import Job
from benchmarks.measuring import OPENMP_SPINS, hardware, table_head, table_line
from example.receipts import draw_receipt
from finetune.ranks.group import get_device
from finetune.ranks.hardware import resolve_dtype
from finetune.ranks.memory import memory_in_use
from finetune.run_dir import read_metrics

COLUMNS = ["Questions for each image", "Epochs", "Peer, s", "Ours, s", "Of it, the tower", "Ratio", "Target"]
COLUMNS += ["Peer's peak GiB", "Ours"]
EPOCHS = 3
TARGETS = {(1, 1): "1", (1, 3): "2", (4, 3): "5"}  # by questions and epochs
IGNORED = -100
GEMMA3_4B = {
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    | {"num_attention_heads": 16, "image_size": 896, "patch_size": 14, "vision_use_head": False},
}


class Setup(NamedTuple):
    peer: str
    image_size: int
    images: dict[int, int]  # by the number of questions for each
    step_rows: int
    seq_len: int  # holds about `step_rows` rows


CPU = Setup("transformers + PEFT", 512, {1: 12, 4: 4}, 4, 384)
CARD = Setup("Unsloth", 896, {1: 512, 4: 128}, 16, 5120)
REHEARSAL = Setup(CPU.peer, 16, {1: 4, 4: 2}, 2, 192)


class Result(NamedTuple):
    seconds: list[float]  # at the end of each epoch
    tower: float
    peak: float


def write_rows(folder: Path, images: int, questions: int) -> None:
    draw, rows = random.Random(0), []
    for number in range(images):
        image, answers = draw_receipt(draw)
        image.save(folder / f"{number}.jpg")
        asked = [*answers.items(), ("Is it a receipt?", "yes"), ("How many lines has it?", "three")]
        rows += [{"image": f"{number}.jpg", "question": q, "answer": a} for q, a in asked[:questions]]
    (folder / "rows.json").write_text(json.dumps(rows))


def write_gemma(folder: Path, is_tiny: bool) -> Path:
    """Random weights, with Gemma 3's template and a token for each byte."""
    import transformers

    from tests.family_tokenizers import template_source
    from tests.vision.models import seeing_folder

    shutil.copytree(seeing_folder("gemma3"), folder)
    (folder / "chat_template.jinja").write_text(template_source("gemma3"))
    if not is_tiny:
        (folder / "model.safetensors").unlink()
        image_id = json.loads((folder / "config.json").read_text())["image_token_index"]
        config = transformers.Gemma3Config(**GEMMA3_4B, image_token_index=image_id)
        with get_device():
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}}
        outer = {"processor_class": "Gemma3Processor", "image_processor": images}
        (folder / "processor_config.json").write_text(json.dumps(outer))
        del model
        torch.cuda.empty_cache()
    return folder


# --- The peer, in a process of its own


def load_peer(setup: Setup, name: str) -> tuple[Any, Any]:
    lora = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0}
    dtype = resolve_dtype("auto", get_device())
    if setup.peer == "Unsloth":
        from unsloth import FastVisionModel

        how = {"use_gradient_checkpointing": False}
        model, processor = FastVisionModel.from_pretrained(name, dtype=dtype, load_in_4bit=False, **how)
        return FastVisionModel.get_peft_model(model, finetune_vision_layers=False, **lora, **how), processor

    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(get_device())
    processor = AutoProcessor.from_pretrained(name)
    if model.config.model_type == "idefics3":
        processor.image_processor.size = {"longest_edge": setup.image_size}
    text_only = r".*(text|language)_model\.layers\..*_proj"
    return get_peft_model(model, LoraConfig(target_modules=text_only, **lora)), processor


def peer_batch(processor: Any, folder: Path, rows: list[dict[str, str]]) -> dict[str, Any]:
    """Only replies have labels, and logits are made only from the first of them on."""
    from PIL import Image

    texts, replies = [], []
    for row in rows:
        asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
        answered = {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}
        prompt = processor.apply_chat_template([asked], add_generation_prompt=True)
        texts.append(processor.apply_chat_template([asked, answered]).rstrip())
        replies.append(len(processor.tokenizer.tokenize(texts[-1].removeprefix(prompt))))
    images = [[Image.open(folder / row["image"])] for row in rows]
    options = {"padding": True, "padding_side": "left", "add_special_tokens": False, "return_tensors": "pt"}
    batch = processor(text=texts, images=images, **options)
    kept = max(replies) + 1
    labels = batch["input_ids"][:, -kept:].clone()
    for own, length in zip(labels, replies, strict=True):
        own[:-length] = IGNORED
    return {**batch.to(get_device()), "targets": labels[:, 1:].to(get_device()), "logits_to_keep": kept}


def train_peer(setup: Setup, name: str, folder: Path) -> None:
    model, processor = load_peer(setup, name)
    device, rows = get_device(), json.loads((folder / "rows.json").read_text())
    params = [param for param in model.train().parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, 1e-4, fused=True)

    def step(rows: list[dict[str, str]]) -> torch.Tensor:
        batch = peer_batch(processor, folder, rows)
        targets = batch.pop("targets")
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            if setup.peer == "Unsloth":  # its own fused loss is its fastest way
                before = batch["input_ids"].size(1) - batch.pop("logits_to_keep") + 1
                loss = model(
                    **batch, labels=torch.nn.functional.pad(targets, (before, 0), value=IGNORED)
                ).loss
            else:
                logits = model(**batch, use_cache=False).logits[:, :-1]
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    if device.type == "cuda":
        step(rows[: setup.step_rows]).item()  # compiles
    seconds, start = [], time.perf_counter()
    for epoch in range(EPOCHS):
        random.Random(epoch).shuffle(rows)
        losses = [step(rows[i : i + setup.step_rows]) for i in range(0, len(rows), setup.step_rows)]
        print(f"Loss {torch.stack(losses).mean().item():.3f}")
        seconds.append(time.perf_counter() - start)
    (folder / "peer.json").write_text(json.dumps([seconds, 0, memory_in_use(device)[1] / 2**30]))


# --- The comparison


def finished(job: Job) -> str:
    with job:
        if job.finish(None):
            sys.exit(1)
        return job.output()


def run_peer(setup: Setup, name: str, folder: Path) -> Result:
    arguments = ["-m", "benchmarks.images", "--as_peer", json.dumps([setup, name, str(folder)])]
    finished(Job(setup.peer, arguments, folder / "peer.log", {"GOMP_SPINCOUNT": str(OPENMP_SPINS)}))
    return Result(*json.loads((folder / "peer.json").read_text()))


def run_ours(setup: Setup, name: str, folder: Path) -> Result:
    data = {"instruct_data": str(folder / "rows.json"), "image_size": setup.image_size}
    settings = {"model_id_or_path": name, "data": data, "epochs": EPOCHS, "seq_len": setup.seq_len}
    settings |= {"run_dir": str(folder / "run"), "cache_dir": str(folder / "cache")}
    settings |= {"checkpoint": False, "no_ckpt": True, "no_eval": True, "log_freq": 1}
    (folder / "config.yaml").write_text(json.dumps(settings))
    output = finished(
        Job("ours", ["-m", "finetune", "train", str(folder / "config.yaml")], folder / "ours.log")
    )
    tower = float(re.search(r"Encoded \S+ images in (\S+) s", output)[1])
    steps = read_metrics(folder / "run", "train")
    rates = sorted(row["wps"] for row in steps if row["wps"])  # a step that recorded a graph has none
    total = sum(row["tokens"] / (row["wps"] or rates[len(rates) // 2]) for row in steps)
    # Packs run on across an epoch's end, so each epoch counts as an equal share of the steps' time.
    seconds = [tower + total * epoch / EPOCHS for epoch in range(1, EPOCHS + 1)]
    return Result(seconds, tower, steps[-1]["peak_allocated_mem"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, choices=[1, 4], help="for each image; by default, both")
    parser.add_argument("--rehearse", action="store_true", help="on a toy model")
    parser.add_argument("--as_peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        setup, name, folder = json.loads(options.as_peer)
        return train_peer(Setup(*setup), name, Path(folder))

    setup = REHEARSAL if options.rehearse else CARD if torch.cuda.is_available() else CPU
    print(f"{hardware()}, beside {setup.peer}\n\n{table_head(COLUMNS)}")
    with tempfile.TemporaryDirectory() as place:
        name = "HuggingFaceTB/SmolVLM-256M-Instruct"
        if setup is not CPU:
            name = str(write_gemma(Path(place) / "model", options.rehearse))
        for questions in [options.questions] if options.questions else setup.images:
            folder = Path(tempfile.mkdtemp(dir=place))
            write_rows(folder, setup.images[questions], questions)
            peer, ours = run_peer(setup, name, folder), run_ours(setup, name, folder)
            for epochs in (1, EPOCHS):
                theirs, own = peer.seconds[epochs - 1], ours.seconds[epochs - 1]
                times = [f"{seconds:.1f}" for seconds in (theirs, own, ours.tower)]
                ratio = [f"{theirs / own:.2f}", TARGETS.get((questions, epochs), "")]
                peaks = [f"{peer.peak:.2f}", f"{ours.peak:.2f}"]
                print(table_line([str(questions), str(epochs), *times, *ratio, *peaks]), flush=True)


if __name__ == "__main__":
    main()
