"""Files count by their bytes, since a size and a time can stay the same through an edit."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from finetune.ranks.distributed import from_all_ranks, get_rank, get_world_size, require_same_inputs, together


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def shared_among_ranks(work: Callable[[Path], Any], paths: Sequence[Path]) -> list[Any]:
    """Every rank does a part, on a few threads, and gets all the results."""
    require_same_inputs(digest_of([path.name for path in paths]))
    ranks = get_world_size()
    with together(), ThreadPoolExecutor(4) as threads:
        own = list(threads.map(work, paths[get_rank() :: ranks]))
    parts = from_all_ranks(own)
    return [parts[index % ranks][index // ranks] for index in range(len(paths))]
