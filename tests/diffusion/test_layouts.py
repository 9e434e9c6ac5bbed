"""Every layout gives the run of one process. DIFFUSION_MATRIX=1 adds 4 ranks, and every family."""

import os
import socket
import subprocess
import sys
from functools import cache, partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from finetune.commands.export import export
from finetune.commands.generate import generate
from finetune.errors import UserError
from finetune.run.checkpoint import Checkpointer
from tests.diffusion.test_passes import check_context_parallel_pass
from tests.test_utils import (
    REPO,
    last_checkpoint,
    read_metrics,
    run_training,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
)
from tests.tiny_pipelines import FAMILIES, ROOT, diffusion_args, mixed_dataset, pipeline_folder

MATRIX = bool(os.environ.get("DIFFUSION_MATRIX"))
LAYOUTS = {  # name: ranks, settings
    "batches": (1, {"batch_size": 2}),
    "live": (1, {"data.precompute": False, "batch_size": 2}),
    "recompute": (1, {"checkpoint": True}),
    "compile": (1, {"compile": True, "checkpoint": True}),
    "replicas": (2, {"parallel.dp_degree": 2, "batch_size": 2, "data.precompute": False}),
    "shards": (2, {"parallel.dp_shards": 2, "checkpoint": True}),
    "tp": (2, {"parallel.tp_degree": 2, "batch_size": 2}),
    "cp": (2, {"parallel.cp_degree": 2, "batch_size": 2, "checkpoint": True}),
    "replicas_compile": (2, {"parallel.dp_degree": 2, "compile": True}),
    "replicas_shards": (4, {"parallel.dp_degree": 2, "parallel.dp_shards": 2}),
    "shards_tp": (4, {"parallel.dp_shards": 2, "parallel.tp_degree": 2}),
    "replicas_cp": (4, {"parallel.dp_degree": 2, "parallel.cp_degree": 2}),
}
FULL = {"lora.enable": False, "optim.lr": 1e-3}
ONE_SIZE = {"data.dataset_config": ROOT / "one_size.json"}  # each size would be compiled anew
KINDS = {"lora": {}, "full": FULL, "float8": {"base_dtype": "float8"}}
KINDS |= {"small_lora": ONE_SIZE, "small_full": ONE_SIZE | FULL}
SPREAD = [
    ("cogview4", "lora", "live"),
    ("ltx", "float8", "recompute"),
    ("cogvideox", "lora", "replicas"),
    ("ltx", "float8", "shards"),
    ("cogview4", "lora", "tp"),
    ("flux", "lora", "cp"),
    ("wan", "full", "cp"),
    ("wan", "full", "tp"),
    ("hunyuan", "full", "replicas_shards"),
]
EAGER = [layout for layout in LAYOUTS if "compile" not in layout]
EVERY = [
    (name, kind, layout)
    for name in FAMILIES
    for kind, layout in [
        *product(["lora", "full"], EAGER),
        *product(["float8"], ["recompute", "replicas", "shards", "tp"]),
        ("small_lora", "compile"),
        ("small_full", "replicas_compile"),
    ]
    if name in ("flux", "wan") or not layout.endswith("cp")
]


def args_of(name, kind, layout=None):
    settings = KINDS[kind] | (LAYOUTS[layout][1] if layout else {})
    return diffusion_args(name, ROOT / "runs" / f"{name}-{kind}-{layout}", settings)


@cache
def plain_run(name, kind):
    return run_training(args_of(name, kind))


def assert_same_run(run, reference, tolerance=1e-4):
    def results(run):
        (file,) = last_checkpoint(run).glob("diffusers/**/*.safetensors")
        metrics = {key: read_metrics(run, key) for key in ("loss", "grad_norm")}
        return metrics | {"eval_loss": read_metrics(run, "eval_loss", "eval")} | load_file(file)

    torch.testing.assert_close(results(run), results(reference), atol=tolerance, rtol=tolerance)


def run_each(jobs):
    """The compiler traces each block and splits its passes. It writes no C++, which takes minutes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
        for job in jobs:
            torch.compiler.reset()
            job()


def _run_each_on_ranks(rank, world_size, filename, filename_rpc, jobs):
    setup_mp_test_dist(rank, world_size, filename)
    run_each(jobs)


def on_ranks(ranks, jobs):
    if ranks == 1:
        return run_each(jobs)
    spawn_for_all_world_sizes(_run_each_on_ranks, [ranks], [jobs])


def generating(out):
    (ROOT / "prompts.txt").write_text("a red cat\n\na blue cat\na red cat\n")
    options = {"prompts": str(ROOT / "prompts.txt"), "height": "32", "width": "32", "steps": "2"}
    return partial(generate, str(plain_run("cogview4", "lora")), out=str(out), **options)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4] if MATRIX else [1, 2])
@pytest.mark.parametrize("family", FAMILIES if MATRIX else ["spread"])
def test_each_layout_matches_one_process(family, ranks, tmp_path):
    cases = [case for case in EVERY if case[0] == family] if MATRIX else SPREAD
    cases = [case for case in cases if LAYOUTS[case[2]][0] == ranks]
    jobs = [partial(run_training, args_of(*case)) for case in cases]
    if ranks == 2:
        jobs.append(generating(tmp_path / "spread"))
        split_context = diffusion_args("wan", tmp_path / "unused", {"parallel.cp_degree": 2})
        jobs.append(partial(check_context_parallel_pass, split_context))
    on_ranks(ranks, jobs)
    for name, kind, layout in cases:
        assert_same_run(args_of(name, kind, layout).run_dir, plain_run(name, kind))

    if ranks == 2:
        generating(tmp_path / "alone")()
        spread, alone = (
            {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("spread", "alone")
        )
        assert spread == alone and sorted(alone) == ["0001.png", "0003.png", "0004.png", "metadata.jsonl"]
        assert len(set(alone.values())) == 4


@pytest.mark.parametrize("kind", ["lora", "full"] if MATRIX else ["lora"])
@pytest.mark.parametrize("name", FAMILIES if MATRIX else ["cogview4"])
def test_a_resumed_run_equals_an_unbroken_one(name, kind, tmp_path, monkeypatch):
    settings = KINDS[kind] | {"epochs": 2, "ckpt_freq": 1, "param_dtype": "bfloat16"}
    settings |= {"lora.dropout": 0.1} if kind == "lora" else {}
    unbroken, save = run_training(diffusion_args(name, tmp_path / "unbroken", settings)), Checkpointer.save

    def save_and_die(checkpointer, *step):
        save(checkpointer, *step)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "save", save_and_die)
        run_training(diffusion_args(name, tmp_path / "broken", settings))
    assert last_checkpoint(tmp_path / "broken").name == "checkpoint_000001"
    assert_same_run(run_training(diffusion_args(name, tmp_path / "broken", settings)), unbroken, tolerance=0)
    assert read_metrics(unbroken, "epoch")[-1] == 2


@pytest.mark.parametrize("name", FAMILIES if MATRIX else ["ltx"])
def test_float8_weights_change_the_loss_only_a_little(name):
    narrow, wide = (read_metrics(plain_run(name, kind), "loss") for kind in ("float8", "lora"))
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.02)


@pytest.mark.skipif(not MATRIX, reason="starts two fresh interpreters; set DIFFUSION_MATRIX=1")
def test_accelerate_launches_it(tmp_path):
    reference = plain_run("flux", "lora")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port} train.py"
    settings = ["--model_id_or_path", pipeline_folder("flux"), "--data.dataset_config", mixed_dataset()]
    command = [sys.executable, "-m", *launch.split(), ROOT / "tiny.yaml", *settings, "--run_dir", tmp_path]
    subprocess.run([*command, "--parallel.dp_degree", "2"], cwd=REPO, check=True, timeout=300)
    assert_same_run(tmp_path, reference)


def test_a_fold_is_held_out_and_language_commands_say_no(tmp_path):
    args = args_of("flux", "lora")
    args.run_dir, args.max_steps, args.epochs = str(tmp_path / "run"), 1, None
    args.eval_fold, args.data.eval_fraction = 2, 0.5
    assert read_metrics(run_training(args), "step", "eval") == [0, 1]
    assert "perplexity" not in (tmp_path / "run/metrics.eval.jsonl").read_text()
    with pytest.raises(UserError, match="only `finetune generate`"):
        export(args.run_dir, str(tmp_path / "out"), format="hf")
