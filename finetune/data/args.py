"""The `data` settings."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class InstructArgs:
    shuffle: bool = True
    dynamic_chunk_fn_call: bool = True


@dataclass
class DataArgs:
    # Each of these three is `path[:weight],...` or a list of `path[:weight]`.
    data: str | list[str] = ""
    instruct_data: str | list[str] = ""
    eval_instruct_data: str | list[str] = ""
    shuffle: bool = False
    instruct: InstructArgs = field(default_factory=InstructArgs)
    eval_fraction: float = 0.0
    columns: dict[str, str] = field(default_factory=dict)
    on_error: Literal["stop", "skip"] = "stop"
    too_long: Literal["drop", "truncate", "stop"] = "drop"
    share_prefixes: bool = True
