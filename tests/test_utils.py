"""A tiny model, data for it, and a way to run a function on several ranks."""

import atexit
import gc
import json
import os
import random
import shutil
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

import finetune.ranks.group
from finetune.args import TrainArgs
from finetune.data.args import DataArgs
from finetune.data.batches import steps_of
from finetune.data.packing import Packer
from finetune.model.formats.native import args_from_params
from finetune.model.formats.reader import parameter_shapes
from finetune.ranks.group import end_ranks, from_all_ranks, get_rank, get_world_size
from finetune.tasks.inputs import open_inputs
from tests.tiny_tokenizer import write_tokenizer
from train import _train

gc.set_threshold(50_000)  # importing and tracing make many objects, and little garbage
os.fsync = lambda descriptor: None  # a third of a tiny run, and no test cuts the power

REPO = Path(__file__).parent.parent
TINY_PARAMS = {
    "dim": 32,
    "n_layers": 2,
    "head_dim": 16,
    "hidden_dim": 48,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "vocab_size": 320,
}


def write_native_model(folder, std=0.1, **params):
    folder, params = write_tokenizer(folder), TINY_PARAMS | params
    (folder / "params.json").write_text(json.dumps(params))
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in parameter_shapes(args_from_params(params)).items():
        weight = torch.randn(shape, generator=generator) * std + ("norm" in name)
        if ".experts." in name:
            tensors |= {
                name.replace("experts", f"experts.{i}"): part.clone() for i, part in enumerate(weight)
            }
        else:
            tensors[name] = weight
    safetensors.torch.save_file(tensors, folder / "consolidated.safetensors")
    return folder


def write_chats(path, pairs):
    rows = ([{"role": "user", "content": ask}, {"role": "assistant", "content": say}] for ask, say in pairs)
    Path(path).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows))
    return str(path)


def _counting_pairs(count, seed):
    draw = random.Random(seed).randint
    spans = [(draw(0, 80), draw(1, 12)) for _ in range(count)]
    return [(f"Count {n} from {a}.", " ".join(map(str, range(a, a + n)))) for a, n in spans]


def _build_once():
    """Spawned ranks import this file too, and find the parent's folder in the environment."""
    if "LEAN_FINETUNE_TEST_DIR" not in os.environ:
        root = Path(tempfile.mkdtemp(prefix="lean-finetune-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        write_native_model(root / "model")
        write_chats(root / "train.jsonl", _counting_pairs(48, seed=0))
        write_chats(root / "eval.jsonl", _counting_pairs(7, seed=1))
        os.environ.update(LEAN_FINETUNE_TEST_DIR=str(root), XDG_CACHE_HOME=str(root / "cache"))
    return Path(os.environ["LEAN_FINETUNE_TEST_DIR"])


_ROOT = _build_once()
MODEL_PATH = str(_ROOT / "model")
DATA_PATH = str(_ROOT / "train.jsonl")
EVAL_DATA_PATH = str(_ROOT / "eval.jsonl")
TINY_CONFIG = _ROOT / "tiny.yaml"
if not TINY_CONFIG.exists():
    TINY_CONFIG.write_text(
        f"model_id_or_path: {MODEL_PATH}\n"
        f"data:\n  instruct_data: {DATA_PATH}\n  eval_instruct_data: {EVAL_DATA_PATH}\n"
        "seq_len: 128\nmax_steps: 3\nparam_dtype: float32\ncompile: false\n"
        "lora:\n  rank: 4\noptim:\n  lr: 1e-2\n"
    )


def tiny_args(run_dir, overrides=None, **top_level):
    """A three-step fp32 run. Overrides are spelt as on the command line: {"lora.rank": 2}."""
    return TrainArgs.load(TINY_CONFIG, {"run_dir": run_dir, **(overrides or {}), **top_level})


def run_training(args):
    with ExitStack() as exit_stack:
        _train(args, exit_stack)
    return Path(args.run_dir)


def read_metrics(run_dir, key, kind="train"):
    lines = (Path(run_dir) / f"metrics.{kind}.jsonl").read_text().splitlines()
    return [json.loads(line)[key] for line in lines]


def last_checkpoint(run_dir):
    return max(Path(run_dir).glob("checkpoints/checkpoint_*"))


def saved_weights(run_dir):
    (path,) = last_checkpoint(run_dir).glob("consolidated/*.safetensors")
    return safetensors.torch.load_file(path)


def assert_same_run(run_dir, reference, tolerance=1e-4):
    for key, kind in (("loss", "train"), ("grad_norm", "train"), ("eval_loss", "eval")):
        got, wanted = read_metrics(run_dir, key, kind), read_metrics(reference, key, kind)
        torch.testing.assert_close(
            got, wanted, atol=tolerance, rtol=tolerance, msg=f"{run_dir}: {key} {got} {wanted}"
        )
    torch.testing.assert_close(
        saved_weights(run_dir), saved_weights(reference), atol=tolerance, rtol=tolerance
    )


def get_dataloader(seed=0, seq_len=10000, rank=None, world_size=None):
    """Endless packs of the tiny data, with no prefix shared, so that `sizes` describes each."""
    data = DataArgs(instruct_data=DATA_PATH, share_prefixes=False)
    args = TrainArgs(data=data, model_id_or_path=MODEL_PATH, seq_len=seq_len, seed=seed)
    rank, world_size = get_rank() if rank is None else rank, world_size or get_world_size()
    packer = Packer(open_inputs(args).datasets.train, seq_len, seed)
    return (step.batches[0] for step in steps_of(packer, args, world_size, rank, world_size))


def setup_mp_test_dist(rank, world_size, filename, model_parallel=1, seed=0):
    assert model_parallel == 1, "tensor parallelism is chosen by the `parallel` settings"
    on_gpus = torch.cuda.device_count() >= world_size
    if on_gpus:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if on_gpus else "gloo",
        init_method=f"file://{filename}",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(minutes=3),
    )
    torch.manual_seed(seed)


@contextmanager
def as_launched(rank, world_size, filename):
    """Joins, watches and leaves the other ranks as under torchrun, with a quicker heartbeat."""
    if world_size > 1:
        setup_mp_test_dist(rank, world_size, filename)
        finetune.ranks.group.BEAT_SECONDS = finetune.ranks.group.GRACE_SECONDS = 0.2
        finetune.ranks.group.Heartbeat().start()
        from_all_ranks(None)
    try:
        yield
    finally:
        end_ranks("")


def _run_rank(rank, function, deterministic, *args):
    if Path("/sys/class/net/lo").exists():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
    function(rank, *args)
    if dist.is_initialized():
        dist.destroy_process_group()


def spawn_for_all_world_sizes(test_func, world_sizes=(2,), args=(), deterministic=False, timeout=400):
    """Calls `test_func(rank, world_size, filename, filename_rpc, *args)` in one new process for each rank."""
    for world_size in world_sizes:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (test_func, deterministic, world_size, f"{folder}/store", f"{folder}/rpc", *args)
            ranks = torch.multiprocessing.start_processes(
                _run_rank, arguments, nprocs=world_size, join=False, start_method="forkserver"
            )
            deadline = time.monotonic() + timeout
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    for process in ranks.processes:
                        process.kill()
                    raise TimeoutError(f"{test_func.__name__} hung on {world_size} ranks")


def _train_each(rank, world_size, filename, filename_rpc, runs):
    setup_mp_test_dist(rank, world_size, filename)
    for args in runs:
        run_training(args)


def train_on_ranks(world_size, runs):
    """Several runs in one set of processes."""
    spawn_for_all_world_sizes(_train_each, [world_size], [list(runs)])
