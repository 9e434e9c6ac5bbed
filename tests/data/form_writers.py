"""Random conversations, and a writer for each form. A writer gives None if its form cannot hold the row."""

import json

WORDS = [
    "kiln",
    "glaze",
    "Tórshavn",
    "窯",
    "1.50",
    '"cone 6"',
    "a\\b",
    "{x}",
    "[2]",
    "<b>",
    "why?",
    "\n",
    "user:",
]
NAMES = ("fire", "weigh", "mix")
SCHEMA = {"type": "object", "properties": {"type": {"type": "string"}}}
FUNCTIONS = [{"name": name, "description": f"To {name}.", "parameters": SCHEMA} for name in NAMES]


def random_row(rng):
    """In OpenAI's chat form, which is the oracle for the others."""

    def text():
        return " ".join(["So", *rng.choices(WORDS, k=rng.randint(0, 4)), f"{rng.randrange(1000)}."])

    def reply(**fields):
        thought = {"reasoning_content": text()} if thinks and rng.random() < 0.7 else {}
        return {"role": "assistant", "content": text(), **thought, **weight, **fields}

    has_tools, thinks, masks = (rng.random() < share for share in (0.45, 0.3, 0.3))
    messages = [{"role": "system", "content": text()}] if rng.random() < 0.4 else []
    for turns_left in reversed(range(rng.randint(1, 3))):
        weight = {"weight": 0} if masks and turns_left and rng.random() < 0.7 else {}
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.randint(0, 2) if has_tools else 0):
            functions = [
                {"name": name, "arguments": {"type": text()}} for name in rng.sample(NAMES, rng.randint(1, 3))
            ]
            calls = [
                {"id": f"{each['name']}{len(messages)}", "type": "function", "function": each}
                for each in functions
            ]
            messages.append(reply(content=rng.choice(["", text()]), tool_calls=calls))
            for call in calls:
                result = json.dumps({"said": text()}, ensure_ascii=False)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        messages.append(reply())
    tools = [{"type": "function", "function": function} for function in FUNCTIONS] if has_tools else []
    return {"messages": messages, "tools": tools}


def _system_apart(row):
    first, *rest = row["messages"]
    return (first["content"], rest) if first["role"] == "system" else (None, row["messages"])


def _weight(message):
    return {"weight": 0} if "weight" in message else {}


def _only_text(row):
    return not row["tools"] and all(len(message) == 2 for message in row["messages"])


def _with_blocks(messages, key, replier, text, thought, call, result):
    """Results are blocks of a user's message, and come back last first."""
    written = []
    for message in messages:
        if message["role"] == "tool":
            if written[-1]["role"] != "user":
                written.append({"role": "user", key: []})
            written[-1][key].insert(0, result(message["tool_call_id"], message["content"]))
            continue
        blocks = [thought(message["reasoning_content"])] if "reasoning_content" in message else []
        blocks += [text(message["content"])] if message["content"] else []
        blocks += [call(each["id"], **each["function"]) for each in message.get("tool_calls", ())]
        written.append(
            {"role": "user" if message["role"] == "user" else replier, key: blocks} | _weight(message)
        )
    return written


def anthropic(row):
    system, messages = _system_apart(row)
    messages = _with_blocks(
        messages,
        "content",
        "assistant",
        lambda text: {"type": "text", "text": text},
        lambda text: {"type": "thinking", "thinking": text, "signature": "c2ln"},
        lambda id, name, arguments: {"type": "tool_use", "id": id, "name": name, "input": arguments},
        lambda id, text: {
            "type": "tool_result",
            "tool_use_id": id,
            "content": [{"type": "text", "text": text}],
        },
    )
    tools = [{"name": f["name"], "description": f["description"], "input_schema": SCHEMA} for f in FUNCTIONS]
    system = system and [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    return {"system": system, "messages": messages, "tools": row["tools"] and tools}, {}


def bedrock(row):
    system, messages = _system_apart(row)
    messages = _with_blocks(
        messages,
        "content",
        "assistant",
        lambda text: {"text": text},
        lambda text: {"reasoningContent": {"reasoningText": {"text": text}}},
        lambda id, name, arguments: {"toolUse": {"toolUseId": id, "name": name, "input": arguments}},
        lambda id, text: {"toolResult": {"toolUseId": id, "content": [{"json": json.loads(text)}]}},
    )
    specs = [
        {"name": f["name"], "description": f["description"], "inputSchema": {"json": SCHEMA}}
        for f in FUNCTIONS
    ]
    config = {"tools": [{"toolSpec": spec} for spec in specs]} if row["tools"] else None
    system = system and [{"text": system}, {"cachePoint": {"type": "default"}}]
    return {"system": system, "messages": messages, "toolConfig": config}, {}


def gemini(row):
    system, messages = _system_apart(row)
    contents = _with_blocks(
        messages,
        "parts",
        "model",
        lambda text: {"text": text},
        lambda text: {"text": text, "thought": True},
        lambda id, name, arguments: {"functionCall": {"name": name, "args": arguments}},
        lambda id, text: {
            "function_response": {"name": id.rstrip("0123456789"), "response": json.loads(text)}
        },
    )
    schema = {"type": "OBJECT", "properties": {"type": {"type": "STRING"}}}
    tools = row["tools"] and [{"functionDeclarations": [f | {"parameters": schema} for f in FUNCTIONS]}]
    return {
        "systemInstruction": system and {"parts": [{"text": system}]},
        "contents": contents,
        "tools": tools,
    }, {}


def responses(row):
    system, messages = _system_apart(row)
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": message["tool_call_id"],
                    "output": message["content"],
                }
            )
            continue
        if "reasoning_content" in message:
            items.append(
                {
                    "type": "reasoning",
                    "summary": [{"type": "summary_text", "text": message["reasoning_content"]}],
                }
            )
        if message["content"]:
            part = {
                "type": "input_text" if message["role"] == "user" else "output_text",
                "text": message["content"],
            }
            items.append({"type": "message", "role": message["role"], "content": [part]} | _weight(message))
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            items.append(
                {"type": "function_call", "id": "fc", "call_id": call["id"]} | function | _weight(message)
            )
    tools = row["tools"] and [{"type": "function"} | function for function in FUNCTIONS]
    return {"instructions": system, "input": items[:1], "output": items[1:], "tools": tools}, {}


def sharegpt(row):
    speakers = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
    turns = []
    for message in row["messages"]:
        turn = {"from": speakers[message["role"]], "value": message["content"], "masked": "weight" in message}
        thought = message.get("reasoning_content")
        if "tool_calls" not in message:
            turns.append(turn | {"thinking": thought})
            continue
        if message["content"]:
            turns.append(turn)
        for call in message["tool_calls"]:
            value = (f"<think>\n{thought}\n</think>\n\n" if thought else "") + json.dumps(call["function"])
            turns.append(turn | {"from": "function_call", "value": value})
            thought = None
    return {"conversations": turns, "tools": json.dumps(row["tools"] and FUNCTIONS)}, {}


def parts_with_value(row):
    messages = []
    for message in row["messages"]:
        values = [("reasoning", message.get("reasoning_content")), ("text", message["content"])]
        values += [("tool_call", json.dumps(call["function"])) for call in message.get("tool_calls", ())]
        content = [{"type": kind, "value": value} for kind, value in values if value]
        trained = message["role"] == "assistant" and "weight" not in message
        messages.append({"role": message["role"], "content": content, "loss_weight": float(trained)})
    return row | {"messages": messages}, {}


def _last_turn_apart(row):
    """None unless all that is trained follows the last user message."""
    messages = row["messages"]
    cut = max(index for index, message in enumerate(messages) if message["role"] == "user") + 1
    if any(message["role"] == "assistant" and "weight" not in message for message in messages[:cut]):
        return None
    return [{key: value for key, value in m.items() if key != "weight"} for m in messages[:cut]], messages[
        cut:
    ]


def openai_preference(row):
    sides = _last_turn_apart(row)
    worse = [{"role": "assistant", "content": "No."}]
    return sides and (
        {"input": row | {"messages": sides[0]}, "preferred_output": sides[1], "non_preferred_output": worse},
        {"completion": "preferred_output"},
    )


def answer_repeats_the_question(row):
    sides = _last_turn_apart(row)
    return sides and ({"prompt": sides[0], "completion": sides[0][-1:] + sides[1], "tools": row["tools"]}, {})


def table_cells(row):
    sides = _last_turn_apart(row)
    cells = sides and {"prompt": sides[0], "completion": sides[1], "tools": row["tools"]}
    return cells and ({name: json.dumps(value) for name, value in cells.items()}, {})


def chosen_only(row):
    return {"chosen": row["messages"], "rejected": row["messages"][:-1], "tools": row["tools"]}, {
        "completion": "chosen"
    }


def _from_texts(write):
    def writer(row):
        system, messages = _system_apart(row)
        texts = [message["content"] for message in messages]
        pairs = list(zip(texts[::2], texts[1::2], strict=False))
        return (write(pairs) | {"system": system}, {}) if _only_text(row) else None

    return writer


def _templated(begin, turn):
    def writer(row):
        text = begin + "".join(turn.format(**message) for message in row["messages"])
        return ({"text": text}, {}) if _only_text(row) else None

    return writer


WRITERS = {
    writer.__name__: writer
    for writer in (
        *(anthropic, bedrock, gemini, responses, openai_preference, sharegpt, parts_with_value),
        *(answer_repeats_the_question, table_cells, chosen_only),
    )
} | {
    "strings": _from_texts(lambda pairs: {"dialog": [text for pair in pairs for text in pair]}),
    "lists": _from_texts(lambda pairs: {"chat": [list(pair) for pair in pairs]}),
    "turns": _from_texts(lambda pairs: {"chat": [{"input": q, "output": a} for q, a in pairs]}),
    "speakers": _from_texts(lambda pairs: {"chat": [{"human": q, "bot": a} for q, a in pairs]}),
    "dialogue": _from_texts(
        lambda pairs: {"chat": "".join(f"\n\nHuman: {q}\n\nAssistant: {a}" for q, a in pairs)}
    ),
    "history": _from_texts(
        lambda pairs: {"history": pairs[:-1], "query": pairs[-1][0], "response": pairs[-1][1] + "</s>"}
    ),
    "chatml": _templated("", "<|im_start|>{role}\n{content}<|im_end|>\n"),
    "llama": _templated(
        "<|begin_of_text|>", "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>"
    ),
}
