"""The loop, against a plain transformers + PEFT loop and against itself on other layouts."""

import json
import math
from itertools import islice

import pytest
import torch
from peft import PeftModel

from finetune.args import LoraArgs
from finetune.data.packing import Packer
from finetune.engine.own import OwnEngine
from finetune.errors import UserError
from finetune.monitoring.monitor import Monitor
from finetune.ranks.mesh import gather
from finetune.tasks.inputs import open_inputs
from finetune.wrapped_model import load_model
from tests.model.test_model import our_logits
from tests.test_utils import (
    assert_same_run,
    last_checkpoint,
    read_metrics,
    run_training,
    saved_weights,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    train_on_ranks,
    write_chats,
    write_native_model,
)
from tests.tiny_models import TOKENS, family_folder, their_logits, their_model


def their_loss(model, samples):
    """One padded batch, scored by transformers itself."""
    ids = [torch.tensor(sample.tokens.astype(int)) for sample in samples]
    labels = [row.masked_fill(~torch.tensor(s.trained), -100) for row, s in zip(ids, samples, strict=True)]
    pad = torch.nn.utils.rnn.pad_sequence
    return model(input_ids=pad(ids, batch_first=True), labels=pad(labels, True, -100)).loss


@pytest.mark.parametrize("lora", [True, False])
def test_ten_steps_match_a_plain_loop(tmp_path, lora):
    folder = family_folder("smollm2")
    settings = {"model_id_or_path": folder, "lora.enable": lora, "optim.pct_start": 0.3, "max_norm": 0.5}
    args = tiny_args(tmp_path / "run", settings, max_steps=10, num_microbatches=2, checkpoint=True)
    run = run_training(args)

    model = their_model(folder)
    if lora:  # a run that cannot move gives the initial adapter
        start = run_training(tiny_args(tmp_path / "start", settings | {"optim.lr": 0}, max_steps=1))
        model = PeftModel.from_pretrained(model, last_checkpoint(start) / "peft", is_trainable=True)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 10, pct_start=0.3, cycle_momentum=False)
    datasets = open_inputs(args).datasets
    (source,), (held_out,) = datasets.train, datasets.eval
    eval_samples = [held_out.sample(i) for i in range(len(held_out.sizes))]
    packs = Packer([source], args.seq_len, args.seed)

    losses, norms, rates, evals = [], [], [], [their_loss(model, eval_samples).item()]
    for _ in range(10):
        loss = their_loss(model, [source.sample(i) for pack in islice(packs, 2) for _, i in pack])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(params, 0.5).item())
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    evals.append(their_loss(model, eval_samples).item())

    assert max(norms) > 0.5 and evals[1] < evals[0] - 0.1
    assert read_metrics(run, "lr") == pytest.approx(rates, rel=1e-9)
    assert read_metrics(run, "loss") == pytest.approx(losses, abs=1e-4)
    assert read_metrics(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert read_metrics(run, "eval_loss", "eval") == pytest.approx(evals, abs=1e-4)
    assert read_metrics(run, "perplexity", "eval") == pytest.approx([math.exp(x) for x in evals], rel=1e-3)


@pytest.mark.slow
def test_ranks_and_accumulation_agree(tmp_path):
    """Rows train 2 or 99 tokens, some experts stay idle, and there are fewer eval rows than ranks."""
    model = write_native_model(tmp_path / "model", moe={"num_experts": 24, "num_experts_per_tok": 2})
    rows = [("x" * 90, ""), ("y", "0123456" * 14), ("z" * 80, "ok"), ("w", "abcdefg" * 14)]
    common = {
        "model_id_or_path": model,
        "data.instruct_data": write_chats(tmp_path / "train.jsonl", [(a, b or "k") for a, b in rows]),
        "data.eval_instruct_data": write_chats(tmp_path / "eval.jsonl", [("v", rows[1][1])]),
        "optim.eps": 1e-4,  # or Adam would turn rounding in a near-zero gradient into a full step
    }
    cases = {
        "lora": {"packs_per_step": 2, "lora.train_tokens": "2"},
        "full": {"packs_per_step": 2, "lora.enable": False, "checkpoint": True},
        "odd": {"packs_per_step": 3, "epochs": 1, "ckpt_only_lora": False},  # a rank has no pack at the end
        "bf16": {"packs_per_step": 2, "lora.enable": False, "param_dtype": "bfloat16", "optim.lr": 1e-3},
    }

    def args(name, layout, **more):
        return tiny_args(tmp_path / f"{name}-{layout}", common | cases[name], **more)

    train_on_ranks(2, [args(name, "ranks") for name in cases])
    for name in cases:
        one_batch = run_training(args(name, "batch", batch_size=3))
        tolerance = 2e-2 if name == "bf16" else 1e-4
        assert_same_run(run_training(args(name, "accumulated")), one_batch, tolerance)
        assert_same_run(tmp_path / f"{name}-ranks", one_batch, tolerance)


def _check_every_rank(rank, world_size, filename, _, wanted_logits, tmp_path):
    setup_mp_test_dist(rank, world_size, filename)
    for folder, wanted in wanted_logits.items():
        model = load_model(folder, LoraArgs(enable=False), False, torch.float32)
        params = list(model.parameters())
        assert sum(p.to_local().numel() for p in params) * world_size == sum(
            gather(p).numel() for p in params
        )
        with torch.no_grad():
            logits = model(TOKENS.to(params[0].device), [len(TOKENS)]).cpu()
        torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)

    # A fault that only one rank meets stops both, with its cause.
    data = {"data.instruct_data": str(tmp_path / "absent.jsonl")} if rank else {}
    with pytest.raises(UserError, match="absent.jsonl"):
        run_training(tiny_args(tmp_path / "run", data))


@pytest.mark.slow
def test_every_rank_holds_its_share_of_the_right_model(tmp_path):
    folders = [family_folder(family) for family in ("llama", "smollm3", "qwen3_moe")]
    wanted = {folder: their_logits(their_model(folder)) for folder in folders}
    spawn_for_all_world_sizes(_check_every_rank, [2], [wanted, tmp_path])


def poison_gradient(monkeypatch, bad_steps):
    plain_loss, steps = OwnEngine.loss, []

    def loss(task, batch):
        steps.append(task)
        return plain_loss(task, batch) * (torch.inf if len(steps) in bad_steps else 1)

    monkeypatch.setattr(OwnEngine, "loss", loss)
    return steps


@pytest.mark.parametrize("lag", [0, 1])  # as on a CPU and on a GPU
def test_a_bad_gradient_changes_nothing_and_stops_the_run(tmp_path, monkeypatch, lag):
    steps = poison_gradient(monkeypatch, bad_steps={3, 4})
    monkeypatch.setattr(Monitor, "lag", lag)
    settings = {"lora.enable": False, "no_eval": True, "max_steps": 9, "ckpt_freq": 2}
    with pytest.raises(UserError, match="step 3 is not finite"):
        run_training(tiny_args(tmp_path, settings))
    assert len(steps) == 3 + lag and last_checkpoint(tmp_path).name == "checkpoint_000002"
    assert read_metrics(tmp_path, "grad_norm")[2:] == [None]
    with torch.no_grad():
        in_memory = steps[0].model(TOKENS.to(steps[0].device)).cpu()
    assert torch.equal(in_memory, our_logits(last_checkpoint(tmp_path) / "consolidated"))


def test_fp16_skips_an_overflow_and_learns_as_fp32_does(tmp_path, monkeypatch):
    settings = {"no_eval": True, "optim.schedule": "constant", "max_steps": 4}
    wanted = run_training(tiny_args(tmp_path / "fp32", settings))
    poison_gradient(monkeypatch, bad_steps={5})
    run = run_training(tiny_args(tmp_path / "fp16", settings, param_dtype="float16", max_steps=6))
    assert read_metrics(run, "grad_norm")[:4] == pytest.approx(read_metrics(wanted, "grad_norm"), rel=2e-2)
    assert read_metrics(run, "loss_scale") == [2**14] * 4 + [2**13] * 2
    assert all(tensor.isfinite().all() for tensor in saved_weights(run).values())


def test_fp16_gives_up_when_no_scale_helps(tmp_path, monkeypatch):
    poison_gradient(monkeypatch, bad_steps=range(99))
    with pytest.raises(UserError, match="param_dtype: float32"):
        run_training(tiny_args(tmp_path, param_dtype="float16", no_eval=True, max_steps=50))


def test_evaluation_and_logging_follow_their_settings(tmp_path):
    (tmp_path / "notes.txt").write_text("any folder will do")
    run = run_training(
        tiny_args(tmp_path, max_steps=5, eval_freq=2, log_freq=3, ckpt_freq=1, num_ckpt_keep=2)
    )
    assert read_metrics(run, "step", "eval") == [0, 2, 4, 5] and read_metrics(run, "step") == [3, 5]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "checkpoint_000004",
        "checkpoint_000005",
    ]
    row = json.loads((run / "metrics.train.jsonl").read_text().splitlines()[-1])
    assert row["percent_done"] == 100 and row["eta_in_seconds"] == 0 and min(row["wps"], row["avg_wps"]) > 0


def test_another_run_is_never_overwritten(tmp_path):
    run_training(tiny_args(tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="run_dir"):
        run_training(tiny_args(tmp_path, seed=1))
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_failed_save_leaves_no_checkpoint(tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("finetune.tasks.supervised.write_peft", full_disk)
    with pytest.raises(UserError, match="No space left"):
        run_training(tiny_args(tmp_path))
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_bad_row_stops_the_run_before_the_model_loads(tmp_path):
    model = write_native_model(tmp_path / "model")
    (model / "consolidated.safetensors").unlink()
    data = write_chats(tmp_path / "chats.jsonl", [("a", "b")])
    with open(data, "a") as file:
        file.write('{"messages": [{"role": "user", "content": "Anyone?"}]}\n')
    with pytest.raises(UserError, match=r"chats\.jsonl\D+2"):
        run_training(tiny_args(tmp_path / "run", {"data.instruct_data": data}, model_id_or_path=model))
    assert not (tmp_path / "run" / "args.yaml").exists()
