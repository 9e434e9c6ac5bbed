"""Hands a model to transformers, if the `backend` setting asks for it or our own network declines it."""

from pathlib import Path

from finetune.errors import SettingError, import_extra
from model.args import ModelArgs, ModelError
from model.fallback.refusals import refuse_hopeless
from model.formats.reader import quantisation_of, read_json


def describe_for_transformers(folder: Path, native: bool, declined: str = "") -> ModelArgs:
    """`declined` says why our own network will not run it."""
    path = folder / "config.json"
    if native or not path.is_file():
        raise SettingError("backend", f"is transformers, but {folder} is not in Hugging Face's format")
    quantisation_of(folder, native=False)
    fields = read_json(path)
    try:
        refuse_hopeless(fields)
        purpose = f"{declined}.\nRunning it through transformers" if declined else "`backend: transformers`"
        import_extra("transformers", "transformers", purpose)
        reader = refuse_hopeless.__module__.replace("refusals", "reader")  # `model` may have another name
        import_extra(reader, "transformers", purpose)  # too old a release lacks its imports
        from model.fallback.config import describe

        return describe(fields)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
