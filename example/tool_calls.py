"""Writes function-calling data for a made-up bicycle hire desk. The phrases are model-written.

Usage: python example/tool_calls.py FOLDER
"""

import itertools
import json
import random
import sys
from pathlib import Path

SYSTEM = "You work at a bicycle hire desk. Answer every request with one tool call."
STATIONS = ["Harbour", "Old Town", "University", "Market", "Riverside", "Castle", "Stadium", "Museum"]
STATION = {"station": {"type": "string", "enum": STATIONS}}
TOOLS = {
    "count_bikes": ("Says how many bicycles are free at a station.", STATION),
    "reserve": ("Holds bicycles at a station.", STATION | {"bikes": {"type": "integer"}}),
    "report_fault": ("Reports a broken part.", {"bike_id": {"type": "integer"}, "part": {"type": "string"}}),
}


def requests() -> list[tuple[str, str, dict]]:
    rows: list[tuple[str, str, dict]] = []
    for station in STATIONS:
        for ask in ("Any bikes left at {}?", "How many are free at {}?", "Is {} empty?", "Check {} for me."):
            rows.append((ask.format(station), "count_bikes", {"station": station}))
        for ask, bikes in itertools.product(("Hold {} bikes at {}.", "We need {} at {}."), range(2, 7)):
            rows.append((ask.format(bikes, station), "reserve", {"station": station, "bikes": bikes}))
    for part, bike in itertools.product(("chain", "brake", "saddle", "bell"), range(101, 900, 53)):
        rows.append(
            (f"The {part} on bike {bike} is broken.", "report_fault", {"bike_id": bike, "part": part})
        )
    return rows


def conversation(request: str, name: str, arguments: dict) -> str:
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": request},
        {"role": "assistant", "tool_calls": [call]},
    ]
    functions = (
        {"name": tool, "description": purpose, "parameters": {"type": "object", "properties": properties}}
        for tool, (purpose, properties) in TOOLS.items()
    )
    tools = [{"type": "function", "function": function} for function in functions]
    return json.dumps({"messages": messages, "tools": tools}) + "\n"


def main(folder: Path) -> None:
    rows = [conversation(*request) for request in requests()]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "eval.jsonl").write_text("".join(rows[:16]))
    (folder / "train.jsonl").write_text("".join(rows[16:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
