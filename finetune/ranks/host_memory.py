"""The host's memory in bytes, within a container's limit."""

import os
import re
import resource
import sys
from pathlib import Path

# A container's limit, and the line of its statistics that counts what cannot be dropped: cgroup v2, then v1.
CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"),
)


def _read_number(path: str, label: str = "") -> int | None:
    """The one after `label`, or the first. None if there is no such file, or it says `max` for no limit."""
    try:
        text = Path(path).read_text()
    except OSError:
        return None
    found = re.search(rf"^{label}\s*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def _installed_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def total_memory() -> int:
    limit = _read_number("/sys/fs/cgroup/memory.max")
    return _installed_memory() if limit is None else min(_installed_memory(), limit)


def available_memory() -> int:
    """What can still be taken now."""
    available_kib = _read_number("/proc/meminfo", "MemAvailable:")
    if available_kib is None:
        return _installed_memory() // 2
    available = available_kib * 1024
    for limit_file, statistics_file, held_label in CGROUPS:
        limit = _read_number(f"/sys/fs/cgroup/{limit_file}")
        held = _read_number(f"/sys/fs/cgroup/{statistics_file}", held_label)
        if limit is not None and held is not None:
            available = min(available, limit - held)
    return available


def process_memory() -> tuple[int, int]:
    """What this process holds now, and held at its peak."""
    if sys.platform == "linux":
        now_kib = _read_number("/proc/self/status", "VmRSS:") or 0
        peak_kib = _read_number("/proc/self/status", "VmHWM:") or now_kib
        return now_kib * 1024, peak_kib * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, peak
