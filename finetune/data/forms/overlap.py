"""A prompt and an answer that are both lists of messages. The answer may repeat some or all of the prompt."""

from typing import Any

from finetune.data.types import Message, RowError


def join_sides(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Each message of either side is in the result, and a repeated one only once."""
    system, prompt = _split_system(prompt)
    own_system, answer = _split_system(answer)
    if system and own_system and _said(system) != _said(own_system):
        raise RowError("The prompt and the answer have different system messages. Remove one.")
    system = own_system or system
    if not prompt or not answer or answer[0]["role"] != "user":
        return system + prompt + answer
    asked = _said(prompt)
    answered = _said(answer[:-1])
    for start in range(len(answered) - len(asked) + 1):
        if answered[start : start + len(asked)] == asked:
            end = start + len(asked)
            return system + answer[:start] + _merged(prompt, answer[start:end]) + answer[end:]
    for count in range(min(len(asked), len(answered)), 0, -1):
        if asked[-count:] == answered[:count]:
            return system + prompt[:-count] + _merged(prompt[-count:], answer[:count]) + answer[count:]
    return system + prompt + answer


def _split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    count = 0
    while count < len(messages) and messages[count]["role"] == "system":
        count += 1
    return messages[:count], messages[count:]


def _said(messages: list[Message]) -> list[Any]:
    return [
        (
            message["role"],
            message["content"].strip(),
            [call["function"] for call in message.get("tool_calls", ())],
        )
        for message in messages
    ]


def _merged(prompt: list[Message], repeated: list[Message]) -> list[Message]:
    """The answer's copy, with what only the prompt's has. A reply that either leaves out is not trained."""
    merged = []
    for first, second in zip(prompt, repeated, strict=True):
        weight = {"weight": min(first["weight"], second["weight"])} if "weight" in first else {}
        merged.append(first | second | weight)
    return merged
