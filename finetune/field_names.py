"""What the names of a row's fields, or of a table's columns, mean."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

Columns = dict[str, str]  # `data.columns`: a meaning, such as `prompt` -> the user's name for that field

FIELDS = {
    "messages": ("messages", "conversations", "conversation", "interactions", "chat", "dialogue", "dialog"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "instructions"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "answer", "response", "solution", "reply", "assistant"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "tools": ("tools", "functions", "function_description"),
    "images": ("images", "image", "image_url", "input_image"),
    "text": ("text", "content"),
    "label": ("label", "kto_tag", "accepted", "is_correct"),
    "only_last": ("only_last",),
    "chosen": ("chosen", "chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
}
# `data.columns` also renames the two keys of a message and the two speakers, and `mask: ""` ignores masks.
MESSAGE_COLUMNS = ("role", "content", "user", "assistant")
MAPPABLE = (*FIELDS, *MESSAGE_COLUMNS, "mask")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls"), "call"),
}
# Fields that say where a row came from, and so are never its prompt or its answer.
_BOOKKEEPING = re.compile(
    r"id|idx|index|uid|uuid|url|meta|metadata|timestamp|split|row|#|n[or]\.?|unnamed:.*|.*_(id|no|nr|url)"
)
SOUND_AND_VIDEO = {"audio", "audios", "input_audio", "video", "videos"}
MEDIA = {*FIELDS["images"], *SOUND_AND_VIDEO}

_MEANINGS = {name: meaning for meaning, names in FIELDS.items() for name in names}
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]+)\}")
# Notes that a row gets when a setting applies to it. A setting that applies to no row is refused.
GETS_TEMPLATE = "has its prompt built from its columns"
GETS_SYSTEM = "gets `data.system`"


class Wording(NamedTuple):
    """The settings that build a conversation from a row's cells; see data/forms/prompt_template.py."""

    system: str = ""
    template: str = ""
    answers: tuple[str, ...] = ()  # the columns that are trained as one JSON object

    @property
    def cells(self) -> list[str]:
        """The columns that the template names."""
        return [name for name in TEMPLATE_PART.findall(self.template) if name]

    def known_columns(self, columns: Columns) -> Columns:
        """`columns` plus those named here, keyed `prompt 0` and so on, so that a table's header is found."""
        prompts = {f"prompt {index}": name for index, name in enumerate(self.cells)}
        answers = {f"completion {index}": name for index, name in enumerate(self.answers)}
        return columns | prompts | answers


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Normalises a name: `System Prompt `, `system-prompt` and `systemPrompt` all give `system_prompt`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def meaning_of(name: str, columns: Columns) -> str | None:
    """The key of FIELDS that `name` stands for, if any. A "" in `columns` turns off a key's usual names."""
    for ours, theirs in columns.items():
        meaning = ours.partition(" ")[0]
        if meaning in FIELDS and theirs and fold(theirs) == fold(name):
            return meaning
    usual = _MEANINGS.get(fold(name))
    return None if usual and columns.get(usual) == "" else usual


def mapping_note(ours: str, theirs: str) -> str:
    """The note on each row that uses an entry of `data.columns`. An entry that no row uses is refused."""
    return f"`{theirs}` is read as `{ours}`"


def unused_note(name: str) -> str:
    return f"the field `{name[:40]}` is not used"


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(fold(name)))


def list_names(row: dict[str, Any]) -> str:
    """Lists a row's or a message's field names, for an error message."""
    return "it has " + (", ".join(f"`{name[:40]}`" for name in list(row)[:12]) or "no fields")


def with_dotted_names(row: Any, columns: Columns) -> Any:
    """If `columns` names `a.b`, flattens the object under `a` into the fields `a.b`, `a.c` and so on."""
    dotted = [fold(name) for name in columns.values() if "." in name]
    if not dotted or not isinstance(row, dict):
        return row
    named = set(map(fold, columns.values()))
    fields: dict[str, Any] = {}
    for name, value in row.items():
        is_reached = isinstance(value, dict) and any(each.startswith(f"{fold(name)}.") for each in dotted)
        if is_reached:
            fields |= with_dotted_names({f"{name}.{key}": member for key, member in value.items()}, columns)
        if not is_reached or fold(name) in named:
            fields[name] = value
    return fields
