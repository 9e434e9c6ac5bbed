"""The `data` settings."""

from dataclasses import dataclass, field
from typing import Literal

from finetune.errors import UserError, did_you_mean
from finetune.field_names import MAPPABLE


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

    def __post_init__(self) -> None:
        if not 0 <= self.eval_fraction < 1:
            raise UserError(
                f"`data.eval_fraction` is {self.eval_fraction}. It must be at least 0 and below 1: "
                "0.05 holds out 5% of the rows."
            )
        for ours, theirs in self.columns.items():
            if ours not in MAPPABLE:
                is_swapped = theirs in MAPPABLE
                hint = f" Did you mean `{theirs}: {ours}`?" if is_swapped else did_you_mean(ours, MAPPABLE)
                raise UserError(
                    f"`data.columns` has the unknown key `{ours}`. Its keys are {', '.join(MAPPABLE)}; "
                    f"its values are the names in your files.{hint}"
                )
        named = [name for name in self.columns.values() if name]
        if len(set(named)) < len(named):
            raise UserError(f"`data.columns` gives one name two meanings: {self.columns}. Remove one.")
