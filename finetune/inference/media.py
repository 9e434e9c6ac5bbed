"""`finetune generate` for a diffusion model: an image or a video for each prompt."""

import json
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from finetune.args import MAX_SEED, require_encoding
from finetune.config import bounded, check_bounds, convert, require_known
from finetune.console import printable
from finetune.data.read.folders import ROW_SUFFIXES, SOURCE_SUFFIXES
from finetune.diffusion.data import LARGEST, read_text
from finetune.diffusion.families import Size
from finetune.diffusion.media import write_video
from finetune.diffusion.pipeline import Pipeline, require_extra
from finetune.diffusion.weights import ADAPTER, BASE, BASE_VERSION
from finetune.errors import UserError, require
from finetune.files import read_json, scratch_beside
from finetune.inference.output import explaining_write_errors, require_new_file
from finetune.inference.saved import report_other_base
from finetune.ranks.group import (
    fail_on_all_ranks,
    from_all_ranks,
    get_device,
    get_rank,
    get_world_size,
    join_ranks,
)
from finetune.ranks.hardware import resolve_dtype
from finetune.run.record import MANIFEST, RECORD, chosen_checkpoint, read_manifest

logger = logging.getLogger(__name__)


@dataclass
class Options:
    """The options of `generate` for a diffusion model. None means the pipeline's own default."""

    prompt: str = ""
    prompts: str = ""
    out: str = ""
    base: str = ""
    seed: int = bounded(0, 0, MAX_SEED)
    height: int | None = bounded(None, 1, LARGEST.height)
    width: int | None = bounded(None, 1, LARGEST.width)
    frames: int | None = bounded(None, 1, LARGEST.frames)
    steps: int | None = bounded(None, 1, 1000)
    guidance: float | None = bounded(None, 0, 1000)
    fps: int | None = bounded(None, 1, 1000)
    param_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"

    def __post_init__(self) -> None:
        require(bool(self.prompt) != bool(self.prompts), "--prompt TEXT", "or `--prompts FILE` is needed")
        require(bool(self.out), "--out", "is needed: a new folder for the images or videos")
        check_bounds(self, "--")


def generate_media(path: str, given: Mapping[str, Any]) -> None:
    join_ranks()
    with fail_on_all_ranks():
        names = [field.name for field in fields(Options)]
        require_known(given, [*names, "data.encoding"] if given.get("prompts") else names, ())
        given = dict(given)
        encoding = given.pop("data.encoding", "")
        require_encoding(encoding)
        options: Options = convert(given, Options, "")
        require_new_file(options.out)
        prompts = _numbered_prompts(options, encoding)
        pipeline, tuned = _find(path, options.base)
        arguments = _sampling_arguments(options, pipeline)
    out = Path(options.out).expanduser()
    is_video = pipeline.family.is_video
    suffix = "mp4" if is_video else "png"
    rows = [{"file_name": f"{line:04d}.{suffix}", "caption": text} for line, text in prompts]
    with fail_on_all_ranks():
        pipeline.fetch()
    if tuned:
        _check_base(pipeline, tuned.parent, is_given=bool(options.base))
    with fail_on_all_ranks():
        pipe = _load(pipeline, tuned, resolve_dtype(options.param_dtype, get_device()))
    with _whole_folder(out) as draft:
        for index in range(get_rank(), len(rows), get_world_size()):
            generator = torch.Generator().manual_seed((options.seed + index) % (MAX_SEED + 1))
            result = pipe(prompt=rows[index]["caption"], generator=generator, output_type="pil", **arguments)
            if is_video:
                write_video(draft / rows[index]["file_name"], result.frames[0], options.fps or 16)
            else:
                result.images[0].save(draft / rows[index]["file_name"])
        if get_rank() == 0:
            (draft / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    logger.info(f"Wrote {len(rows)} file(s) to {out}")


@contextmanager
def _whole_folder(out: Path) -> Iterator[Path]:
    """Gives a folder that becomes `out` once every rank has written its files."""
    token = from_all_ranks(uuid.uuid4().hex)[0]
    with ExitStack() as stack:
        with fail_on_all_ranks(), explaining_write_errors(str(out)):
            draft = stack.enter_context(scratch_beside(out, token))
            yield draft
        with fail_on_all_ranks(), explaining_write_errors(str(out)):
            try:
                draft.rename(out)
            except FileNotFoundError:
                if not out.is_dir():  # if `out` exists, another rank on this disk did the rename first
                    raise


def _numbered_prompts(options: Options, encoding: str) -> list[tuple[int, str]]:
    file = Path(options.prompts).expanduser()
    is_table = file.suffix.lower() in ROW_SUFFIXES + SOURCE_SUFFIXES
    require(not is_table, "--prompts", "must be a text file with one prompt on each line")
    notices: list[str] = []
    lines = read_text(file, encoding, notices).split("\n") if options.prompts else [options.prompt]
    for notice in notices:
        logger.warning(printable(notice))
    prompts = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    require(bool(prompts), "--prompts" if options.prompts else "--prompt", "holds no prompt")
    return prompts


def _find(path: str, base: str) -> tuple[Pipeline, Path | None]:
    """The base pipeline for `path`, and the folder of tuned weights (None if `path` is a pipeline)."""
    folder = Path(path).expanduser().resolve()
    if (folder / "checkpoints").is_dir():
        folder = chosen_checkpoint(folder / "checkpoints")
        logger.info(f"Using {folder}")
    if (folder / "diffusers").is_dir():
        folder = folder / "diffusers"
    if not (folder / BASE).is_file() and not (folder / ADAPTER).is_file():
        require(not base, "--base", "has no use with a whole pipeline")
        return Pipeline(path), None
    if get_rank() == 0 and (folder.parent / MANIFEST).is_file():
        _require_undamaged(folder.parent)
    described = read_json(folder / BASE)
    if not base and described.get("version") != BASE_VERSION:
        raise UserError(f"{folder} has no {BASE} that this release reads. Name the base model with --base")
    try:
        if base:
            return Pipeline(base), folder
        return Pipeline(described["model_id_or_path"], described["commit"]), folder
    except (UserError, OSError) as error:
        raise UserError(f"Cannot open the base model. If it has moved, give --base. ({error})") from error


def _check_base(pipeline: Pipeline, checkpoint: Path, is_given: bool) -> None:
    """Checks the base weights against the run's fingerprint. Call it on every rank: each hashes a part."""
    with fail_on_all_ranks():
        record = read_json(checkpoint / RECORD)
    stored = record.get("fingerprints", {}).get("base weights")
    is_same_commit = pipeline.commit and pipeline.commit == record.get("hub_commit")
    if stored and not is_same_commit and pipeline.fingerprint != stored:
        with fail_on_all_ranks():
            report_other_base(pipeline.name, is_given)


def _require_undamaged(checkpoint: Path) -> None:
    manifest = read_manifest(checkpoint)
    for name in manifest.files:
        if name.startswith("diffusers/") and not manifest.holds(checkpoint, name):
            raise UserError(f"{checkpoint / name} is damaged. Copy it again, or give an earlier checkpoint")


def _sampling_arguments(options: Options, pipeline: Pipeline) -> dict[str, Any]:
    for key in ("frames", "fps"):
        require(pipeline.family.is_video or not getattr(options, key), f"--{key}", "is for video models")
    asked = (options.frames, options.height, options.width)
    valid = pipeline.family.nearest_valid(Size(*(number or 1 for number in asked)))
    arguments = {"num_inference_steps": options.steps, "guidance_scale": options.guidance}
    for key, number, nearest in zip(Size._fields, asked, valid, strict=True):
        if number is None:
            continue
        arguments["num_frames" if key == "frames" else key] = nearest
        if number != nearest:
            logger.warning(f"--{key} {number} becomes {nearest}, the nearest that the model takes")
    return {key: value for key, value in arguments.items() if value is not None}


def _load(pipeline: Pipeline, tuned: Path | None, dtype: torch.dtype) -> Any:
    parts = {}
    if tuned and (tuned / "transformer").is_dir():
        kind = type(pipeline.family.pipe.transformer)
        parts["transformer"] = kind.from_pretrained(tuned / "transformer", dtype=dtype, use_safetensors=True)
    pipe = pipeline.load(dtype, **parts)
    if tuned and not parts:
        require_extra("peft")
        pipe.load_lora_weights(tuned, weight_name=ADAPTER, use_safetensors=True)
    pipe.set_progress_bar_config(disable=True if get_rank() else None)
    return pipe.to(get_device())
