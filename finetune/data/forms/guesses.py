"""Refusals of unknown names, with the settings that are worth trying for them, likeliest first."""

import re
from difflib import get_close_matches
from typing import Any

from finetune.data.forms.fields import Fields
from finetune.data.forms.unclear import Columns, Unclear
from finetune.data.forms.values import is_blank
from finetune.data.types import Message, RowError
from finetune.errors import did_you_mean
from finetune.field_names import BOOKKEEPING, FIELDS, PAIR_SIDE, ROLES, fold, meaning_of

IF_SO = "If these names mean what they seem to, set"
PROMPT_WORDS = (*FIELDS["prompt"], "input", "text", "source", "src", "sentence", "article", "document", "q")
ANSWER_WORDS = (*FIELDS["completion"], "chosen", "target", "tgt", "summary", "label", "category", "a")
REPLIER_WORDS = {"agent", "support", "operator", "tutor", "teacher", "doctor", "advisor", "chatbot", "llm"}
BAD_ANSWER = re.compile(
    r"reject|(non|dis|un)_?preferred|incorrect|wrong|worse|negative|distractor|(^|_)bad(_|$)"
)
_MOST = 4  # fields that are tried for each meaning


def unknown_fields(fields: Fields) -> RowError:
    if any(fold(name) in ("input_ids", "token_ids", "tokens_ids") for name in fields.row):
        return RowError(
            "The row holds token ids, which are not read. Give the text that they were made from.",
            fields.seen(),
        )
    names = _free_names(fields)
    if PAIR_SIDE in fields.row:
        problem = "The row has no prompt, and its answers are not whole conversations."
        return Unclear(problem, "Add a `prompt`.", IF_SO, pairings(fields))
    settings = [{"messages": name} for name in names if _could_be_chat(fields.row[name])][:_MOST]
    for meaning in ("prompt", "input", "completion"):  # one side may hold the whole conversation
        lists = [name for name in fields.names.get(meaning, ()) if isinstance(fields.row[name], list)]
        settings += [{"messages": name} for name in lists]
    # A list of strings may as well be a question's choices, so a pair goes first where half of one is known.
    is_half_a_pair = fields.has("prompt") or fields.has("completion")
    settings = pairings(fields) + settings if is_half_a_pair else settings + pairings(fields)
    if len(names) == 1 and not fields.names and isinstance(fields.row[names[0]], str):
        settings.append({"text": names[0]})
    return Unclear(
        "The row has no `messages`, no `prompt` with a `completion`, and no `text`.",
        "Give it one of those.",
        IF_SO,
        settings,
        fields.seen(),
    )


def refuse_answer_elsewhere(fields: Fields, messages: list[Message]) -> None:
    """For messages that end with no reply. If an earlier one can be trained, only a known name counts."""
    answers = fields.names["completion"] if fields.has("completion") else []
    if not answers and not any(message.get("weight") for message in messages):
        answers = _likeliest_answers(fields)
    if answers:
        [listed, *_] = [name for name in fields.names["messages"] if not is_blank(fields.row[name])]
        raise Unclear(
            "The messages end before the answer, which seems to be in another field.",
            "Add the assistant's reply to them.",
            IF_SO,
            [{"prompt": listed, "completion": name} for name in answers],
            fields.seen(),
        )


def pairings(fields: Fields) -> list[Columns]:
    """Without a telling name, a prompt is taken to stand before its answer."""
    names = _free_names(fields)
    prompts = _likeliest(names, PROMPT_WORDS, fields.row)
    answers = _likeliest_answers(fields)
    if fields.has("completion"):
        return _subject_and_body(names) + [{"prompt": name} for name in prompts]
    if fields.has("prompt") or fields.has("input"):
        return [{"completion": name} for name in answers]
    pairs = [(prompt, answer) for prompt in prompts for answer in answers if prompt != answer]
    pairs.sort(key=lambda pair: _resembles(pair[0], ANSWER_WORDS) + _resembles(pair[1], PROMPT_WORDS))
    return [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]


def _subject_and_body(names: list[str]) -> list[Columns]:
    """Of a ticket or a letter, whose prompt is both."""
    subjects = [name for name in names if fold(name) in ("subject", "title")]
    bodies = [name for name in names if fold(name) in ("body", "description", "message")]
    return [{"prompt": subject, "input": body} for subject in subjects[:1] for body in bodies[:1]]


def _free_names(fields: Fields) -> list[str]:
    return [
        name
        for name, value in list(fields.row.items())[:100]
        if meaning_of(name, fields.columns) in (None, "text", "label", "system", "chosen")
        and name != PAIR_SIDE
        and not is_blank(value)
        and fold(name) not in BOOKKEEPING
        and not fold(name).endswith("_id")
        and not BAD_ANSWER.search(fold(name))
    ]


def _likeliest_answers(fields: Fields) -> list[str]:
    names = [name for name in _free_names(fields) if meaning_of(name, fields.columns) != "system"]
    return _likeliest(names, ANSWER_WORDS, fields.row)


def _likeliest(names: list[str], words: tuple[str, ...], row: dict[str, Any]) -> list[str]:
    ranked = sorted(names, key=lambda name: (not _resembles(name, words), not isinstance(row[name], str)))
    return ranked[:_MOST]


def _resembles(name: str, words: tuple[str, ...]) -> bool:
    """`answers`, `gold_answer` and `anwser` all resemble `answer`."""
    spellings = [fold(name), *fold(name).split("_")]
    if len(spellings) > 2 and "text" in spellings:  # in `target_text`, the other word tells
        spellings.remove("text")
    return any(get_close_matches(spelling, words, n=1, cutoff=0.8) for spelling in spellings)


def _could_be_chat(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip().startswith(("[{", "Human:", "USER:"))
    return isinstance(value, list | dict)


def no_role(message: dict[str, Any]) -> Unclear:
    keys = [key for key, value in message.items() if isinstance(value, str) and fold(key) not in BOOKKEEPING]
    short = [key for key in keys if len(message[key]) < 20 and fold(key) not in ("content", "value", "text")]
    short.sort(key=lambda key: fold(message[key]) not in ROLES)
    settings = [{"role": key} for key in short[:2] if message[key] not in ("message", "text")]
    if len(keys) == 2 and not {"content", "value", "text"}.intersection(
        keys
    ):  # it may be a turn, with a key for each speaker
        settings.append({"user": keys[0], "assistant": keys[1]})
    return Unclear("A message has no `role`.", "Add it.", IF_SO, settings, _keys_of(message))


def no_content(message: dict[str, Any]) -> Unclear:
    keys = [key for key, value in message.items() if isinstance(value, str | list)]
    keys = [key for key in keys if fold(key) not in BOOKKEEPING and key != "name"]
    keys.sort(key=lambda key: -len(str(message[key])))
    settings = [{"content": key} for key in keys[:_MOST]]
    return Unclear("A message has no `content`.", "Add it.", IF_SO, settings, _keys_of(message))


def unknown_role(role: str, columns: Columns) -> Unclear:
    name = fold(role[:40])
    nearest = get_close_matches(name, ROLES, n=1, cutoff=0.75)
    if nearest:
        speakers = [ROLES[nearest[0]]]
    else:
        speakers = ["assistant"] if name in REPLIER_WORDS else ["user", "assistant"]
    free = [ours for ours in speakers if ours in ("user", "assistant") and ours not in columns]
    return Unclear(
        "A message has an unknown role.",
        "Use system, user, assistant or tool.",
        "Use system, user, assistant or tool or, if it names the speakers rightly, set",
        [{ours: role} for ours in free],
        f"`{role[:40]}`.{did_you_mean(name, ROLES)}",
    )


def _keys_of(message: dict[str, Any]) -> str:
    return "it has " + (", ".join(f"`{key[:40]}`" for key in list(message)[:12]) or "nothing else")
