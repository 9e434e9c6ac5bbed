"""Writes prompts that ask for a colour, and holds the reward that judges the answers. The rows are generated.

Usage: python example/colours.py FOLDER
"""

import json
import re
import sys
from itertools import product
from pathlib import Path
from typing import Any

THINGS = ["car", "house", "shirt", "ball", "door", "bird", "book", "cup"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white"]
NEW_THINGS = ["boat", "hat", "chair", "flower"]
NEW_COLOURS = ["purple", "pink", "brown", "grey"]


def is_the_colour(completions: list[list[dict[str, str]]], colour: list[str], **_: Any) -> list[float]:
    """1 for an answer that is the colour and no other word. `colour` is the rows' column of that name."""
    words = [re.findall(r"\w+", messages[0]["content"].lower()) for messages in completions]
    return [float(given == [wanted]) for given, wanted in zip(words, colour, strict=True)]


def rows(things: list[str], colours: list[str]) -> list[dict[str, Any]]:
    system = {"role": "system", "content": "You extract colors."}
    return [
        {
            "prompt": [
                system,
                {"role": "user", "content": f"A {colour} {thing}.\nAnswer with the color only."},
            ],
            "colour": colour,
        }
        for thing, colour in product(things, colours)
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"train": rows(THINGS, COLOURS), "eval": rows(NEW_THINGS, NEW_COLOURS)}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
