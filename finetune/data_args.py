"""The `data` settings."""

import re
from dataclasses import dataclass, field
from typing import Literal

from finetune.errors import SettingError, UserError, did_you_mean
from finetune.field_names import MAPPABLE


def require_encoding(name: str) -> None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise SettingError(
            "data.encoding", f"is `{name}`, which Python does not know. Write one like cp1250 or shift_jis"
        ) from None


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
    columns: dict[str, str] = field(default_factory=dict)  # our name: the name in the user's files
    on_error: Literal["stop", "skip"] = "stop"
    too_long: Literal["drop", "truncate", "stop"] = "drop"
    share_prefixes: bool = True
    # For diffusion models only.
    dataset_config: str = ""
    precompute: bool = True
    # How files are read.
    encoding: str = ""  # of those that are not Unicode
    sheet: str = ""
    hub_commits: list[str] = field(default_factory=list)  # `OWNER/NAME=COMMIT`; a run fills it in

    def __post_init__(self) -> None:
        if not 0 <= self.eval_fraction < 1:
            raise UserError(
                f"`data.eval_fraction` is {self.eval_fraction}. It must be at least 0 and below 1: "
                "0.05 holds out 5% of the rows."
            )
        require_encoding(self.encoding)
        for pin in self.hub_commits:
            if not re.fullmatch(r"[^=]+/.+=[0-9a-f]{40}", pin):
                raise UserError(
                    f"`data.hub_commits` has `{pin}`. Write OWNER/NAME=COMMIT, with all 40 digits."
                )
        for ours, theirs in self.columns.items():
            if ours not in MAPPABLE:
                hint = did_you_mean(ours, MAPPABLE)
                if theirs in MAPPABLE:
                    hint += f" {'Or' if hint else 'Did you mean'} `{theirs}: {ours}`?"
                raise UserError(
                    f"`data.columns` has the unknown key `{ours}`. Its keys are {', '.join(MAPPABLE)}; "
                    f"its values are the names in your files.{hint}"
                )
        named = [name for name in self.columns.values() if name]
        if len(set(named)) < len(named):
            raise UserError(f"`data.columns` gives one name two meanings: {self.columns}. Remove one.")
