"""`--format peft`: the adapter alone."""

import shutil
from contextlib import suppress
from pathlib import Path

from finetune.build.hub import as_user_errors
from finetune.errors import UserError
from finetune.inference.saved import SavedModel
from finetune.json_file import read_json
from model.formats.peft import read_adapter
from model.formats.peft_versions import mend_for_every_peft
from model.formats.tensor_file import write_json


def _is_on_disk(base_name: str) -> bool:
    return Path(base_name).is_absolute() and any(Path(base_name).glob("*.safetensors"))


def export_peft(folder: Path, saved: SavedModel, rename_base: bool) -> None:
    if not saved.adapter:
        raise UserError("PATH is a whole model, which has no adapter to export. Use --format hf")
    config = read_json(saved.adapter / "adapter_config.json")
    if rename_base:
        with as_user_errors():
            read_adapter(saved.adapter, saved.base.open_weights())  # refuses a base that does not fit
    if rename_base or _is_on_disk(saved.base_name):  # PEFT will load whatever lies there
        saved.check_base()
        config["base_model_name_or_path"] = saved.base.name
    commit = saved.base.commit if rename_base else saved.base_commit
    config.pop("revision", None)
    if commit:
        config["revision"] = commit
    write_json(folder / "adapter_config.json", config)
    shutil.copyfile(saved.adapter / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    with suppress(UserError):  # an adapter is exported without its base too
        mend_for_every_peft(folder, saved.base.args)  # earlier releases did not
