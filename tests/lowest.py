"""Prints the lowest version of each dependency that pyproject.toml allows, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def floors() -> dict[str, str]:
    found = (re.match(r"([\w-]+)>=([\d.]+)", line) for line in PROJECT["dependencies"])
    return {match[1]: match[2] for match in found}


if __name__ == "__main__":
    print("\n".join(f"{name}=={version}" for name, version in floors().items()))
