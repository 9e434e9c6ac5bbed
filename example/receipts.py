"""Draws receipts whose answers only the pixels reveal: the total, and the account that the stamp stands for.

Usage: python example/receipts.py FOLDER
"""

import csv
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ACCOUNTS = {"red": "travel", "green": "meals", "blue": "office", "orange": "repairs"}  # by the stamp's colour
RECEIPTS = {"receipts": 80, "new": 20}  # for each table
SIZE = (384, 512)


def draw_receipt(draw: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """A receipt, and the answer to each question about it."""
    image = Image.new("RGB", SIZE, tuple(draw.randint(235, 255) for _ in range(3)))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(draw.randint(34, 42))
    net = draw.randint(500, 7500)
    total = net + net // 5
    left, top = draw.randint(20, 50), draw.randint(20, 60)
    for line, (name, cents) in enumerate({"Net": net, "Tax": net // 5, "Total": total}.items()):
        pen.text((left, top + 70 * line), name, "black", font)
        pen.text((left + 180, top + 70 * line), f"{cents / 100:.2f}", "black", font)

    colour = draw.choice(list(ACCOUNTS))
    stamp = (draw.randint(100, 284), draw.randint(350, 420), draw.randint(60, 85))  # its centre and radius
    pen.regular_polygon(stamp, draw.choice([3, 4, 6, 32]), draw.randint(0, 359), colour)
    # Naming the colour first gives the model a step that it knows, and so needs far fewer receipts.
    account = f"{colour} stamp: {ACCOUNTS[colour]}"
    return image, {"What is the total?": f"{total / 100:.2f}", "Which account is it for?": account}


def main(folder: Path) -> None:
    draw = random.Random(0)
    (folder / "scans").mkdir(parents=True, exist_ok=True)
    for table, count in RECEIPTS.items():
        with (folder / f"{table}.csv").open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["image", "question", "answer"])
            for number in range(count):
                image, answers = draw_receipt(draw)
                name = f"scans/{table}_{number}.jpg"
                image.save(folder / name, quality=90)
                rows.writerows([name, question, answer] for question, answer in answers.items())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
