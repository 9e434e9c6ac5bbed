"""Whether answers match held-out replies: word for word, or as tool calls."""

import json
from typing import Any

from finetune.inference.tool_calls import call_marker, parse_calls, without_thoughts


def is_right(answer: str, reply: str) -> bool:
    """Calls may differ in order, spacing and ids, but must be in the format that a server looks for."""
    answer = without_thoughts(answer)
    reply = without_thoughts(reply)
    wanted = parse_calls(reply)
    if not wanted:
        return answer == reply
    return call_marker(answer) == call_marker(reply) and _spelt(parse_calls(answer)) == _spelt(wanted)


def _spelt(calls: list[dict[str, Any]]) -> list[str]:
    """As text, where 1.0 is 1 but true is not."""
    plain = json.loads(json.dumps(calls), parse_float=_whole_if_possible)
    return sorted(json.dumps(call, sort_keys=True) for call in plain)


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def mark(answer: str, finish: str, reply: str) -> dict[str, Any]:
    return {"answer": answer, "finish": finish, "right": finish == "stop" and is_right(answer, reply)}


def count_marks(marks: list[dict[str, Any]], replies: list[str]) -> dict[str, dict[str, int]]:
    flags: dict[str, list[bool]] = {"exact_answers": [], "right_calls": [], "cut_off": []}
    for marked, reply in zip(marks, replies, strict=True):
        kind = "right_calls" if parse_calls(reply) else "exact_answers"
        flags[kind].append(marked["right"])
        flags["cut_off"].append(marked["finish"] != "stop")
    return {kind: {"count": sum(each), "of": len(each)} for kind, each in flags.items() if each}
