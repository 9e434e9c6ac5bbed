"""`finetune init`: a short, commented file of settings that fit the data, the model and the machine."""

import shlex
from pathlib import Path

from finetune.console import console_logging
from finetune.files import whole_text_file
from finetune.inference.output import explaining_write_errors, require_new_file
from finetune.ranks.hardware import warn_of_unusable_gpu
from finetune.tuning.choose import choose
from finetune.tuning.machine import require_gpu_size


def init(data: str, *, model: str, out: str = "config.yaml", gpu_gib: float = 0, **overrides: str) -> None:
    """Choose settings for a file of examples, and write them down. Any key can be overridden.

    Args:
        data: the examples: a spreadsheet, conversations, or any other form in docs/data.md.
        model: a Hub id or a folder.
        out: the new file to write.
        gpu_gib: plan for a GPU of this size, and not for this machine.

    Example:
        finetune init tickets.csv --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    require_gpu_size(gpu_gib)
    require_new_file(out)
    warn_of_unusable_gpu()
    with console_logging():
        choice = choose(data, model, overrides, gpu_gib)
    with explaining_write_errors(out), whole_text_file(Path(out).expanduser(), may_replace=False) as file:
        file.write(choice.yaml)
    print(choice.report)
    print(f"Wrote {out}. Next: finetune train {shlex.quote(out)}")
