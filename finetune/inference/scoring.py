"""Whether answers match held-out replies: word for word, or as tool calls."""

import json
from typing import Any

from finetune.inference.tool_calls import call_format, call_marker, parse_calls, without_thoughts


def is_right(answer: str, reply: str, prompt: str = "") -> bool:
    """Calls may differ in order, spacing and ids, but must be in the format that a server looks for."""
    answer = without_thoughts(answer)
    reply = without_thoughts(reply)
    wanted = parse_calls(reply, prompt)
    if not wanted:
        return answer == reply
    made = parse_calls(answer, prompt)
    return call_format(answer) == call_format(reply) and _spelt(made) == _spelt(wanted)


def _spelt(calls: list[dict[str, Any]]) -> list[str]:
    """As text, where 1.0 is 1 but true is not."""
    plain = json.loads(json.dumps(calls), parse_float=_whole_if_possible)
    return sorted(json.dumps(call, sort_keys=True) for call in plain)


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def mark(answer: str, finish: str, reply: str, prompt: str = "") -> dict[str, Any]:
    right = finish == "stop" and is_right(answer, reply, prompt)
    return {"answer": answer, "finish": finish, "right": right}


def kind_of(reply: str, unread_sign: str) -> str:
    """The count that a reply belongs to. `unread_sign` stands in calls whose format cannot be read."""
    if parse_calls(reply):
        return "right_calls"
    answer = without_thoughts(reply)
    is_call = call_marker(answer) or (unread_sign and unread_sign in answer)
    return "exact_calls" if is_call else "exact_answers"


def count_marks(marks: list[dict[str, Any]], kinds: list[str]) -> dict[str, dict[str, int]]:
    flags: dict[str, list[bool]] = {"exact_answers": [], "right_calls": [], "exact_calls": [], "cut_off": []}
    for marked, kind in zip(marks, kinds, strict=True):
        flags[kind].append(marked["right"])
        flags["cut_off"].append(marked["finish"] != "stop")
    return {kind: {"count": sum(each), "of": len(each)} for kind, each in flags.items() if each}
