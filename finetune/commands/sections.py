"""The titled sections in which `finetune check` reports."""

import sys


def show_sections(*sections: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for section in filter(None, sections):
        print(section.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)


def titled(title: str, body: str) -> str:
    return "\n  ".join([title, *body.split("\n")]) if body else ""
