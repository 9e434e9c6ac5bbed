"""One contender's process: `python -m benchmarks.contenders NAME FOLDER ROW_TOKENS GIB`.

It trains as FOLDER/config.yaml says, and leaves a row for each step in FOLDER/metrics.train.jsonl.
Twice it makes a file and waits for a line on stdin: FOLDER/imported, and at its first update FOLDER/warm.

PyTorch is imported late, since Unsloth must come first to set up the allocator and patch transformers.
"""

import os
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

# What each peer imports, from the slowest peer to the fastest.
PEERS = {"transformers + PEFT": "peft", "Liger": "liger_kernel", "Unsloth": "unsloth"}
TRL_WAYS = {
    "TRL": {"precomputes": True, "pair_by_pair": False},
    "TRL, pair by pair": {"precomputes": True, "pair_by_pair": True},
    "TRL, reference at each step": {"precomputes": False, "pair_by_pair": False},
    "TRL, pair by pair, reference at each step": {"precomputes": False, "pair_by_pair": True},
}


def installed_peers() -> list[str]:
    return [name for name, package in PEERS.items() if find_spec(package)]


def import_peer(name: str, folder: Path) -> None:
    if name == "Unsloth":
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        os.environ["UNSLOTH_COMPILE_LOCATION"] = str(folder / "unsloth")  # or it writes into the checkout
    import_module(PEERS[name])


def hold_to(gib: float) -> None:
    import torch

    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(gib * 2**30 / total, 1.0))


def wait_for_turn(sign: Path) -> None:
    sign.touch()
    if not sys.stdin.readline():
        sys.exit("The benchmark has ended without this contender")


def wait_at_first_update(sign: Path) -> None:
    """By then it has loaded and compiled, which takes far longer than the steps that are timed."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def wait(*_: object) -> None:
        if sign.exists():
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # so that it leaves the card idle
        wait_for_turn(sign)

    register_optimizer_step_pre_hook(wait)


def main(name: str, folder: Path, row_tokens: int, gib: float) -> None:
    if name in PEERS:
        import_peer(name, folder)
    if name in TRL_WAYS:
        from benchmarks.trl_peer import train_trl
    import_module("torch._dynamo")  # slow, and every contender's optimizer would import it later
    from benchmarks.peers import train_peer
    from finetune.args import TrainArgs
    from train import _train

    wait_for_turn(folder / "imported")
    wait_at_first_update(folder / "warm")
    if gib:
        hold_to(gib)
    args = TrainArgs.load(str(folder / "config.yaml"))
    if name in PEERS:
        train_peer(name, args, row_tokens)
    elif name in TRL_WAYS:
        train_trl(args, **TRL_WAYS[name])
    else:
        with ExitStack() as exit_stack:
            _train(args, exit_stack)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
