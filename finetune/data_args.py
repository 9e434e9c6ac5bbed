"""The `data` settings."""

import json
import re
from dataclasses import dataclass, field
from typing import Literal

from finetune.errors import SettingError, UserError, did_you_mean
from finetune.field_names import MAPPABLE, TEMPLATE_PART, Wording, fold

TEXT_SETTINGS = ("data.system", "data.prompt_template")  # on the command line, never read as YAML
MAX_NAMED_COLUMNS = 1000
DATA_VERSION = 2  # of the rules by which files become rows. A run keeps those that it started under
WESTERN_OR_UTF8 = "western or utf-8"  # how version 1 read a file without `data.encoding`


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
    columns: dict[str, str | list[str]] = field(default_factory=dict)  # our name: the user's
    on_error: Literal["stop", "skip"] = "stop"
    too_long: Literal["drop", "truncate", "stop"] = "stop"
    share_prefixes: bool = True
    # For diffusion models only.
    dataset_config: str = ""
    precompute: bool = True
    # How files are read.
    encoding: str = ""  # of those that are not Unicode
    sheet: str = ""
    hub_commits: list[str] = field(default_factory=list)  # `OWNER/NAME=COMMIT`; a run fills it in
    system: str = ""
    prompt_template: str = ""
    spellings: list[str] = field(default_factory=list)  # of labels that have several; a run fills it in
    version: int = DATA_VERSION
    inherited: list[str] = field(default_factory=list)  # the wording settings that a run filled in

    def __post_init__(self) -> None:
        if not 0 <= self.eval_fraction < 1:
            raise UserError(
                f"`data.eval_fraction` is {self.eval_fraction}. It must be at least 0 and below 1: "
                "0.05 holds out 5% of the rows."
            )
        if not 1 <= self.version <= DATA_VERSION:
            raise SettingError("data.version", f"must be from 1 to {DATA_VERSION}. For a later one, upgrade")
        require_encoding(self.encoding)
        for pin in self.hub_commits:
            if not re.fullmatch(r"[^=]+/.+=[0-9a-f]{40}", pin):
                raise UserError(
                    f"`data.hub_commits` has `{pin}`. Write OWNER/NAME=COMMIT, with all 40 digits."
                )
        for ours, theirs in self.column_names.items():
            if ours not in MAPPABLE:
                hint = did_you_mean(ours, MAPPABLE)
                if theirs in MAPPABLE:
                    hint += f" {'Or' if hint else 'Did you mean'} `{theirs}: {ours}`?"
                raise UserError(
                    f"`data.columns` has the unknown key `{ours}`. Its keys are {', '.join(MAPPABLE)}; "
                    f"its values are the names in your files.{hint}"
                )
        named = [name for name in self.column_names.values() if name]
        if len(set(named)) < len(named):
            raise UserError(f"`data.columns` gives one name two meanings: {self.columns}. Remove one.")
        self._require_sound_lists()
        self._require_sound_template()

    @property
    def column_names(self) -> dict[str, str]:
        """`columns`, in which a list stands for one column, named by its JSON."""
        return {
            ours: theirs if isinstance(theirs, str) else json.dumps(theirs, ensure_ascii=False)
            for ours, theirs in self.columns.items()
        }

    @property
    def code_page(self) -> str:
        """For `find_encoding`."""
        return self.encoding or (WESTERN_OR_UTF8 if self.version == 1 else "")

    @property
    def wording(self) -> Wording:
        template = self.prompt_template or "\n".join(f"{name}: {{{name}}}" for name in self._listed("prompt"))
        return Wording(self.system, template, self._listed("completion"))

    @property
    def known_columns(self) -> dict[str, str]:
        return self.wording.known_columns(self.column_names)

    def _listed(self, ours: str) -> tuple[str, ...]:
        theirs = self.columns.get(ours, "")
        return () if isinstance(theirs, str) else tuple(theirs)

    def _require_sound_lists(self) -> None:
        for ours, theirs in self.columns.items():
            if isinstance(theirs, str):
                continue
            key = f"data.columns.{ours}"
            if ours not in ("prompt", "completion"):
                raise SettingError(key, "is one name. Only `prompt` and `completion` take a list")
            if ours == "prompt" and re.search("[{}]", "".join(theirs)):
                raise SettingError(key, "lists a name with a brace. Rename that column")
            if not 0 < len(set(theirs) - {""}) == len(theirs) <= MAX_NAMED_COLUMNS:
                raise SettingError(key, f"must list from 1 to {MAX_NAMED_COLUMNS} columns, each once")

    def _require_sound_template(self) -> None:
        for key, text in zip(TEXT_SETTINGS, (self.system, self.prompt_template), strict=True):
            if re.search("[\ud800-\udfff]", text):
                raise SettingError(key, "has bytes that cannot be decoded. Write it in UTF-8")
        if not self.wording.template:
            return
        key = "data.prompt_template" if self.prompt_template else "data.columns.prompt"
        if re.search("[{}]", TEMPLATE_PART.sub("", self.prompt_template)):
            raise SettingError(key, "has a brace that holds no column's name. For a brace, write {{ or }}")
        if not 0 < len(self.wording.cells) <= MAX_NAMED_COLUMNS:
            raise SettingError(key, f"must name from 1 to {MAX_NAMED_COLUMNS} columns, as in {{text}}")
        cells = {fold(name) for name in self.wording.cells}
        names = self.column_names
        for ours in ("prompt", "input"):
            for name in self._listed(ours) or [names.get(ours, "")]:
                if name and fold(name) not in cells:
                    problem = f"is the whole prompt, and lacks `{name}` of `data.columns.{ours}`. Add it"
                    raise SettingError(key, problem)
        if cells.issuperset(map(fold, self.wording.answers or [names.get("completion", "")])):
            raise SettingError(key, "names the answer, so the prompt would contain it. Take it out")
