"""The `finetune` command. Only the chosen command is imported, which keeps `--help` quick."""

import sys
from importlib import import_module

from finetune.commands import ROOT, TRAIN, import_train
from finetune.errors import did_you_mean
from finetune.interrupts import ending_at_once

COMMANDS = {
    "init": "choose settings for a file of examples, and write them down",
    "train": "fine-tune a model as a YAML file says",
    "check": "show what would be trained, without weights or a GPU",
    "eval": "score a model on held-out data, beside its base",
    "generate": "answer one prompt, or a file of them",
    "chat": "talk with a model",
    "export": "write a merged model or an adapter for other tools",
    "cv": "cross-validate: train and score once for each fold",
    "sweep": "train once for each combination of some settings, and name the best",
    "report": "draw runs' curves, data and settings on one page",
}


def main() -> None:
    name, *argv = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("Usage: finetune COMMAND ...   (`finetune COMMAND --help` says more)")
        print("       finetune --version\n")
        print("\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items()))
        return
    if name in ("-V", "--version"):
        print(f"lean-finetune {_version()}")
        return
    if name not in COMMANDS:
        sys.exit(f"Error: `{name}` is not a command.{did_you_mean(name, COMMANDS)} See `finetune --help`.")
    if "--help" in argv or argv == ["-h"]:
        from finetune.commands.help import help_text

        source = TRAIN if name == "train" else ROOT / f"finetune/commands/{name}.py"
        sys.stdout.write(help_text(source, name, f"finetune {name}"))
        return

    with ending_at_once():  # so that Ctrl-C during the slow imports exits with no traceback
        from finetune.commands.cli import run_command

        module = import_train() if name == "train" else import_module(f"finetune.commands.{name}")
    run_command(getattr(module, name), f"finetune {name}", argv)


def _version() -> str:
    """Tries pyproject.toml first, since a clone can run without being installed."""
    import tomllib
    from importlib.metadata import version

    file = ROOT / "pyproject.toml"
    project = tomllib.loads(file.read_text()).get("project", {}) if file.exists() else {}
    return project["version"] if project.get("name") == "lean-finetune" else version("lean-finetune")


if __name__ == "__main__":
    main()
