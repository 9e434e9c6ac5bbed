"""Keeps PyTorch's idle threads from starving another run on the same CPU.

After each operation, GNU OpenMP's threads spin 300,000 times before they sleep. That takes milliseconds,
on cores that the other run's threads need, and each operation waits for its slowest thread.
Fewer threads would mend that too, but would slow a lone run and change how sums are rounded.
"""

import os

SPINS = 3000  # about 0.1 ms, which still bridges the gap between two operations


def shorten_spinning() -> None:
    """OpenMP reads this once, when PyTorch is imported. A user's own choice stands."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
