"""A plain LoRA run, in a process of its own, imports nothing of the features that it does not use."""

import subprocess
import sys

from tests.test_utils import REPO, TINY_CONFIG

# Files and folders of `finetune`.
OPTIONAL = {
    "stores": ["run/store.py", "run/mirror.py"],
    "trackers": ["monitoring/trackers.py"],
    "diffusion": ["diffusion"],
    "preference losses": ["preference"],
    "inference": ["inference"],
    "several ranks": ["ranks/joining.py", "ranks/heartbeat.py", "ranks/messages.py", "ranks/layouts.py"],
    "FSDP and replicas": ["ranks/fsdp.py", "ranks/sums.py", "ranks/local_sgd.py"],
    "tensor and context parallelism": ["ranks/tensor.py", "ranks/context.py"],
    "the profiler": ["monitoring/profiler.py"],
    "the report": ["monitoring/report.py", "monitoring/chart.py"],
    "whole checkpoints": ["build/held_base.py"],
    "schedule-free": ["optim/schedule_free.py"],
    "the other commands": ["commands", "export", "tuning"],
}
RESUMING = ["resume", "find", "changes", "load", "state_reader"]  # in run/
EXTRAS = {"s3fs", "botocore", "tensorboard", "wandb", "mlflow", "diffusers", "schedulefree"}
TRAINS = """
import sys, train
train.train(sys.argv[1], run_dir=sys.argv[2], max_steps=int(sys.argv[3]))
print(*sys.modules)
"""


def imported_by_a_run(run_dir, max_steps):
    command = [sys.executable, "-c", TRAINS, TINY_CONFIG, run_dir, str(max_steps)]
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def module_of(path):
    assert (REPO / "finetune" / path).exists()  # or a file that moved would pass for one not imported
    return "finetune." + path.removesuffix(".py").replace("/", ".")


def assert_nothing_optional(imported):
    for feature, paths in OPTIONAL.items():
        assert not imported & {module_of(path) for path in paths}, feature
    assert not imported & EXTRAS


def test_a_plain_run_imports_no_optional_feature(tmp_path):
    resuming = {module_of(f"run/{name}.py") for name in RESUMING}

    fresh = imported_by_a_run(tmp_path, max_steps=2)
    assert_nothing_optional(fresh)
    assert not fresh & resuming

    resumed = imported_by_a_run(tmp_path, max_steps=3)
    assert_nothing_optional(resumed)
    assert resuming <= resumed
