"""Writes the demo's data: cafe orders, each answered with JSON. The phrases are model-written.

Usage: python example/orders.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

DRINKS = ["latte", "mocha", "espresso", "cappuccino", "americano", "green tea", "hot chocolate", "flat white"]
SIZES = {"small": ["small", "little"], "medium": ["medium", "regular"], "large": ["large", "big"]}
COUNTS = ["one", "two", "three", "four", "five", "six"]
PLACES = {True: ["to go", "to take away"], False: ["for here", "to drink in"]}
REQUESTS = [
    "Can I get {order} {place}?",
    "{order} {place}, please.",
    "Hello! We'd like {order} {place}.",
    "I'll have {order}, and that's {place}.",
    "Make it {order} {place}, thanks.",
]
SYSTEM = "Turn the order into JSON."


def draw_order(draw: random.Random) -> dict:
    drink, size = draw.choice(DRINKS), draw.choice(list(SIZES))
    count, takeaway = draw.randint(1, len(COUNTS)), draw.random() < 0.5
    order = f"{COUNTS[count - 1]} {draw.choice(SIZES[size])} {drink}{'s' * (count > 1)}"
    request = draw.choice(REQUESTS).format(order=order, place=draw.choice(PLACES[takeaway]))
    request = request[0].upper() + request[1:]
    return {"request": request, "drink": drink, "size": size, "count": count, "takeaway": takeaway}


def table(most: int = 700) -> list[dict]:
    """No request comes twice."""
    draw = random.Random(0)
    drawn = [draw_order(draw) for _ in range(700)]
    return list({row["request"]: row for row in drawn}.values())[:most]


def conversation(row: dict) -> str:
    answer = {key: value for key, value in row.items() if key != "request"}
    turns = {"system": SYSTEM, "user": row["request"], "assistant": json.dumps(answer)}
    return json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}) + "\n"


def main(folder: Path) -> None:
    rows = [conversation(row) for row in table()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "eval.jsonl").write_text("".join(rows[:24]))
    (folder / "train.jsonl").write_text("".join(rows[24:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
