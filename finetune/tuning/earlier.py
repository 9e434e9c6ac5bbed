"""What `init` takes over from the run, or the export, that a new run starts from."""

from pathlib import Path

from finetune.config import Verbatim
from finetune.json_file import read_json
from finetune.run.find import find_other
from finetune.run.inherit import inherit
from finetune.run.record import dotted_settings
from finetune.tuning.draft import Draft

ADAPTER_SHAPE = ("lora.rank", "lora.scaling", "lora.target_modules")


def follow_earlier_run(draft: Draft) -> None:
    """An adapter goes on only in its own shape. The rest is what training would take over unasked."""
    path = draft.args.resume.path
    if path:
        draft.set("resume.load", "weights", "a new run, which starts from that one's weights")
    args = draft.args
    is_here = path and Path(path).expanduser().is_dir()  # training itself follows a store
    other = find_other(args.resume, Path(), lambda _: None, is_dry=True) if is_here else None
    earlier = dotted_settings(inherit(args, other))
    if other and args.lora.enable and other.record.settings["lora.enable"]:
        earlier |= {key: other.record.settings[key] for key in ADAPTER_SHAPE}
    elif is_here and args.lora.enable:
        earlier["lora.rank"] = read_json(Path(path).expanduser() / "adapter_config.json").get("r")
    now = dotted_settings(args)
    for key, value in earlier.items():
        if value is not None and value != now.get(key):
            draft.set(key, Verbatim(value) if isinstance(value, str) else value, "as the model was trained")
