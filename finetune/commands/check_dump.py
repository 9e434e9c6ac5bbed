"""`finetune check --dump`: every training sample in a file, which never takes the place of an input."""

import json
import os
from pathlib import Path
from typing import Any

from finetune.data.pair_source import PairSource
from finetune.data.read.paths import SourceSpec, parse_sources
from finetune.data.source import Source
from finetune.data.types import Sample
from finetune.data_args import DataArgs
from finetune.drafts import whole_text_file
from finetune.errors import UserError

DUMP_START = b'{"source": '


def refuse_to_overwrite(path: Path, data: DataArgs, no_eval: bool) -> None:
    """Only an earlier dump is replaced, which covers the settings, the template and the model too."""
    keys = ["data", "instruct_data"]
    if not no_eval:
        keys.append("eval_instruct_data")
    for key in keys:
        for spec in parse_sources(getattr(data, key), key, data.hub_commits):
            if _is_part_of(path, spec):
                raise UserError(
                    f"`--dump {path}` would write into the input {spec.name}. Choose another path."
                )
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"`--dump {path}` must name a file in a folder that exists.")
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            start = file.read(4096)
        if start and not (start.startswith(DUMP_START) and b', "tokens": [' in start):
            raise UserError(
                f"`--dump {path}` would overwrite a file that is not a dump. Choose another path."
            )


def _is_part_of(path: Path, spec: SourceSpec) -> bool:
    if path.resolve().is_relative_to(Path(spec.name).expanduser().resolve()):
        return True
    return path.exists() and any(file.exists() and path.samefile(file) for file in spec.files)


def write_dump(path: Path, sources: list[Source]) -> None:
    try:
        with whole_text_file(path, may_replace=True) as output:
            for source in sources:
                for index in range(len(source.sizes)):
                    file, line = source.place(index)
                    for record in _records_of(source, index):
                        print(json.dumps({"source": file, "line": line, **record}), file=output)
    except OSError as error:
        raise UserError(f"Cannot write the dump {path}: {error.strerror}.") from error


def _records_of(source: Source, index: int) -> list[dict[str, Any]]:
    if not isinstance(source, PairSource):
        return [_arrays_of(source.sample(index))]
    sides = source.pair(index)._asdict()
    return [{"side": side, **_arrays_of(sample)} for side, samples in sides.items() for sample in samples]


def _arrays_of(sample: Sample) -> dict[str, list[int]]:
    return {"tokens": sample.tokens.tolist(), "trained": sample.trained.astype(int).tolist()}
