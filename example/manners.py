"""Writes preference pairs: a cafe's polite answer and its curt one. The phrases are model-written.

Usage: python example/manners.py FILE
"""

import json
import random
import sys
from pathlib import Path

DRINKS = ["latte", "mocha", "espresso", "cappuccino", "green tea", "hot chocolate"]
PRICES = range(2, 7)
QUESTIONS = ["How much are two?", "What do two cost?", "What will I pay for two?", "And the price of two?"]
POLITE = ["Of course. {fact} Enjoy!", "Gladly. {fact} Thank you!", "Thanks for asking. {fact}"]
CURT = ["{fact} Obviously.", "{fact} Work it out yourself next time.", "Ugh. {fact}"]


def pairs() -> list[dict[str, str]]:
    """Both answers hold the fact, so only the manner tells them apart."""
    draw = random.Random(0)
    rows = []
    for drink in DRINKS:
        for price in PRICES:
            fact = f"Two {drink}s are ${2 * price}."
            for question in QUESTIONS:
                chosen = draw.choice(POLITE).format(fact=fact)
                rejected = draw.choice(CURT).format(fact=fact)
                prompt = f"One {drink} is ${price}. {question}"
                rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in pairs()))
