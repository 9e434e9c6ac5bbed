"""What `init` takes over from the run, or the export, that a new run starts from."""

from pathlib import Path
from typing import Any

from finetune.build.hub import LABEL, ModelSource
from finetune.data.refusals import DataError
from finetune.errors import UserError
from finetune.inference.saved import open_saved
from finetune.json_file import read_json
from finetune.language.inputs import open_inputs
from finetune.run.record import dotted_settings
from finetune.tuning.draft import Draft

ADAPTER_SHAPE = ("lora.rank", "lora.scaling", "lora.target_modules", "lora.train_tokens")


def follow_earlier_run(draft: Draft, source: ModelSource) -> None:
    """An adapter goes on only in its own shape, and a model does best with the prompts that it knows."""
    args = draft.args
    if args.resume.path:
        draft.set("resume.load", "weights", "a new run, which starts from that one's weights")
        earlier = _settings_of(args.resume.path)
    else:
        earlier = read_json(source.folder / LABEL).get("settings", {})
    keys = [*ADAPTER_SHAPE] if args.lora.enable and earlier.get("lora.enable") else []
    if args.data.instruct_data:
        keys += ["chat_template", "data.system"]
    now = dotted_settings(args)
    for key in keys:
        if earlier.get(key) and earlier[key] != now[key]:
            draft.set(key, earlier[key], "as the model was trained before")
    if "data.system" in draft.chosen and not _takes_system(draft):
        draft.unset("data.system")


def _takes_system(draft: Draft) -> bool:
    """Not if every row has its own."""
    try:
        open_inputs(draft.args)
    except DataError as error:
        return "No row uses `data.system`" not in str(error)  # any other fault is told later
    return True


def _settings_of(path: str) -> dict[str, Any]:
    """Empty for a store, or a Mistral-native adapter. Training names any misfit."""
    if not Path(path).expanduser().is_dir():
        return {}
    try:
        saved = open_saved(path)
    except UserError:
        return {}
    if saved.adapter and not saved.origin.settings:
        rank = read_json(saved.adapter / "adapter_config.json").get("r")
        return {"lora.enable": True, "lora.rank": rank, "data.system": saved.settings.data.system}
    return saved.origin.settings
