"""Two torchrun nodes with no shared disk lose one of them, and resume to the unbroken run's result.

python -m tests.two_nodes    (as root, with iproute2, after .ci/install-seaweedfs)

The nodes are network namespaces, joined by one link and cut off from everything else. The S3 server
listens in the second. The first is the one that is lost, with its disk and torchrun's meeting point.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.test_utils import REPO, TINY_CONFIG, assert_same_run, read_metrics

NODES = [f"lean-finetune-{os.getpid()}-{node}" for node in range(2)]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
STEPS = 40
ENVIRONMENT = {key: os.environ[key] for key in ("PATH", "HOME") if key in os.environ} | {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_ENDPOINT_URL": f"http://{ADDRESSES[1]}:8333",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "wire",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
MAKE_BUCKET = """
import s3fs, socket, sys, time
while socket.socket().connect_ex((sys.argv[1], 8333)):
    time.sleep(0.2)
s3fs.S3FileSystem().mkdir("runs")
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def make_network(stack):
    for name in NODES:
        ip(f"netns add {name}")
        stack.callback(ip, f"netns delete {name}")
    ip(f"link add name wire netns {NODES[0]} type veth peer name wire netns {NODES[1]}")
    for name, address in zip(NODES, ADDRESSES, strict=True):
        ip(f"-n {name} address add {address}/30 dev wire")
        for device in ("lo", "wire"):
            ip(f"-n {name} link set dev {device} up")


def kill(process):
    """With its children, which torchrun puts in sessions of their own."""
    if process.poll() is None:
        for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def start(stack, node, command, log):
    with log.open("w") as file:
        command = ["ip", "netns", "exec", NODES[node], *map(str, command)]
        process = subprocess.Popen(command, cwd=log.parent, env=ENVIRONMENT, stdout=file, stderr=file)
    stack.callback(kill, process)
    process.output = log.read_text
    return process


def expect_success(processes):
    for process in processes:
        assert process.wait(300) == 0, "\n".join(each.output() for each in processes)


def start_store(stack, root):
    weed = shutil.which("weed", path=REPO / ".venv/seaweedfs/bin") or "weed"
    flags = f"-ip={ADDRESSES[1]} -ip.bind={ADDRESSES[1]} -master.telemetry=false -master.volumeSizeLimitMB=64"
    flags += " -volume.max=64 -s3 -s3.port=8333 -s3.port.iceberg=0"
    start(stack, 1, [weed, "server", f"-dir={root}", *flags.split()], root / "store.log")
    expect_success([start(stack, 0, [sys.executable, "-c", MAKE_BUCKET, ADDRESSES[1]], root / "bucket.log")])


def launch(stack, root, run):
    launcher = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr {ADDRESSES[0]}"
    settings = f"--lora.enable false --max_steps {STEPS} --ckpt_freq 10 --ckpt_store s3://runs/{run}"
    processes = []
    for node in range(2):
        disk = root / f"{run}-{node}"
        command = [sys.executable, *launcher.split(), "--node-rank", node, REPO / "train.py", TINY_CONFIG]
        command += [*settings.split(), "--run_dir", disk / "run", "--cache_dir", disk / "cache"]
        processes.append(start(stack, node, command, root / f"{run}-{node}.log"))
    return processes


def main():
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        make_network(stack)
        start_store(stack, root)
        expect_success(launch(stack, root, "unbroken"))

        lost, survivor = launch(stack, root, "broken")
        deadline = time.monotonic() + 300
        while "Uploaded" not in lost.output():
            assert lost.poll() is None and time.monotonic() < deadline, lost.output()
            time.sleep(0.05)
        kill(lost)
        killed_at = time.monotonic()
        assert survivor.wait(60) != 0 and "Connection closed" not in survivor.output(), survivor.output()
        seconds, step = time.monotonic() - killed_at, read_metrics(root / "broken-0/run", "step")[-1]
        print(f"Node 0 was lost after step {step} of {STEPS}. Node 1 ended {seconds:.1f} s later")
        shutil.rmtree(root / "broken-0")

        expect_success(nodes := launch(stack, root, "broken"))
        (resumed,) = (line for line in nodes[0].output().splitlines() if "Resuming after step" in line)
        assert_same_run(root / "broken-0/run", root / "unbroken-0/run", tolerance=0)
        print(f"{resumed}\nThe losses, gradient norms and final weights equal the unbroken run's exactly")


if __name__ == "__main__":
    main()
