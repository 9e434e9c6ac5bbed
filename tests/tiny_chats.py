"""Model-written conversations of each shape, for the tokenizers' tests."""

import numpy as np


def user(text):
    return {"role": "user", "content": text}


def reply(text, weight=1, **fields):
    return {"role": "assistant", "content": text, "weight": weight, **fields}


def calls(*ids, text="", weight=1):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in ("Zürich", "Brest")]
    made = [{"id": id, "type": "function", "function": f} for id, f in zip(ids, functions, strict=False)]
    return reply(text, weight, tool_calls=made)


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": SCHEMA}}
    for name in ("weather", "tide")
]
TURNS = [user("Capital?"), reply("Paris."), user("River?"), reply("The Seine.")]
RAIN = [user("Rain?"), calls("a"), result("a", "wet outside"), reply("Take a coat.")]
SEA = [user("Sea?"), calls("a"), result("a", '{"metres":1}'), reply("Low.")]
BOTH = [result("a", "wet outside"), result("b", "dry outside"), reply("Mixed.")]
CHATS = {
    "single": (TURNS[:2], []),
    "turns": (TURNS, []),
    "system": ([SYSTEM, *TURNS], []),
    "padded": ([user("Capital?"), reply("\n\n\n Paris. "), *TURNS[2:]], []),
    "weights": ([user("2+2?"), reply("Five.", weight=0), user("Again?"), reply("Four."), *TURNS], []),
    "in_a_row": ([user("Count?"), reply("One."), reply("Two."), *TURNS], []),
    "greeting": ([SYSTEM, reply("Good morning."), *TURNS], []),
    "late_system": ([*TURNS[:3], SYSTEM, TURNS[3]], []),
    "reasoning": ([m | {"reasoning_content": "Recall."} if "weight" in m else m for m in TURNS], []),
    "inline": ([user("Capital?"), reply("<think>\nRecall.\n</think>\n\nParis."), *TURNS[2:]], []),
    "tools": ([*RAIN, *SEA], TOOLS),
    "parallel": ([SYSTEM, user("Both?"), calls("a", "b"), *BOTH], TOOLS),
    "beside": ([user("Both?"), calls("a", "b", text="Let me look."), *BOTH], TOOLS),
}


def trained_turns(samples):
    """For each run of trained tokens: the tokens before it, and the run."""
    turns = []
    for tokens, trained in samples:
        assert len(tokens) == len(trained) and not trained[0] and trained[-1]
        edges = np.flatnonzero(np.diff(np.concatenate([[0], trained, [0]])))
        turns += [
            (tokens[:start].tolist(), tokens[start:end].tolist()) for start, end in edges.reshape(-1, 2)
        ]
    return turns
