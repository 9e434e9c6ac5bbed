"""`finetune generate`: answers to one prompt, or to a file of them."""

import base64
import inspect
import json
import logging
import os
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from finetune.args import TEXT_SETTINGS
from finetune.build.base_model import is_pipeline
from finetune.config import MODEL_SETTINGS, READING_SETTINGS, require_known
from finetune.console import console_logging, say
from finetune.data.forms.images import IMAGE_TAG
from finetune.engine.sampler import Sampling
from finetune.errors import require
from finetune.evaluate.held_out import recall_replies
from finetune.inference.output import (
    Cells,
    cells_of,
    require_new_file,
    require_room,
    say_labelled,
    wants_sheet,
    write_new_file,
    write_sheet,
)
from finetune.inference.prompts import Prompt, PromptEncoder, read_tools
from finetune.inference.session import IMAGE_SETTINGS, Session, Trim
from finetune.ranks.group import fail_on_all_ranks
from finetune.tasks.replies import UNREAD_CALLS, parse_calls, sign_of_unread_calls, without_empty_thoughts
from finetune.vision.pictures import IMAGE_MARK, Picture

logger = logging.getLogger(__name__)


@console_logging(to_stderr=True)
def generate(
    path: str,
    *,
    prompt: str = "",
    image: str | list[str] | None = None,
    prompts: str = "",
    out: str = "",
    system: str = "",
    tools: str = "",
    raw: bool = False,
    compare: bool = False,
    base: str = "",
    base_dtype: str = "",
    max_tokens: int | None = None,
    stop: str | list[str] | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    n: int = 1,
    batch_size: int = Sampling.batch_size,
    pp_degree: int = 1,
    **settings: str,
) -> None:
    """Answer --prompt TEXT, or each prompt of --prompts FILE. docs/inference.md explains every option.

    PATH is a run folder, a checkpoint, a model folder or a Hub id. A diffusion model writes images or
    videos to the folder --out, and has the options in docs/diffusion.md.

    Args:
        prompt: one user message.
        image: an image file to go with it. It may be given several times.
        prompts: a file of prompts, or a folder of images.
        out: a new file for the answers: a .csv or .xlsx sheet, or else JSON lines.
        system: a system prompt, in place of the run's.
        tools: a JSON list of tools, or data whose first row has some.
        raw: continue the text, with no chat template.
        compare: run the base model too.
        base: the base model, if it has moved.
        base_dtype: float8 or nf4, to fit a smaller card.
        max_tokens: the longest answer; by default, what the run's own replies need.
        stop: a text that ends the answer, and is left out. It may be given several times.
        temperature: 0 takes the likeliest token.
        top_p: sample among the likeliest tokens that add up to this share.
        seed: repeats a sampling; by default, a new one.
        n: answers for each prompt.
        batch_size: the most answers at once; 0 is as many as fit.
        pp_degree: ranks that the layers are split over.

    Example:
        finetune generate runs/tickets --prompt "My card has not arrived"
    """
    arguments = dict(locals())
    if _is_diffusion(path):
        require(not base_dtype, "--base_dtype", "is for language models. Use --param_dtype")
        from finetune.inference.media import generate_media

        defaults = inspect.unwrap(generate).__kwdefaults__
        given = {key: arguments[key] for key in defaults if arguments[key] != defaults[key]}
        return generate_media(path, given | settings)

    allowed = MODEL_SETTINGS + IMAGE_SETTINGS + (READING_SETTINGS if prompts else ())
    require_known(settings, allowed, generate.__annotations__)
    images = [image] if isinstance(image, str) else image or []
    require(not (images and prompts), "--image", "goes with --prompt. In --prompts, add a column `image`")
    require(
        bool(prompt or images) != bool(prompts),
        "--prompt TEXT",
        "or `--prompts FILE` is needed, and not both",
    )
    for key in TEXT_SETTINGS:
        require(not (raw and settings.get(key)), f"--{key}", "cannot apply to --raw text. Remove one")
    is_sheet = wants_sheet(out)
    session = Session(path, base, compare, pp_degree, base_dtype, settings)
    recall_replies(session)
    trim = session.trim(stop, raw)
    sampling = session.sampling(
        max_tokens, seed, raw, temperature=temperature, top_p=top_p, batch_size=batch_size, n=n
    )
    with fail_on_all_ranks():
        if out:
            require_new_file(out)
        data = session.saved.settings.data
        encoder = PromptEncoder(
            session.tokenizer, system, read_tools(tools), raw, data, settings.get("data.image_folder", "")
        )
        if prompt and not raw:
            encoder.remind_of_context()
        asked = encoder.of_source(prompts, data) if prompts else [encoder.of_text(prompt, images=images)]
        encoder.remind_of_images(asked)
        require_room(out, len(asked) * n)

    stream = n == 1 and not (prompts or out)
    records = _answer(session, asked, sampling, stream, trim)
    answered = [prompt for prompt in asked for _ in range(n)]  # each record's prompt
    if is_sheet:
        inputs = [cells_of(prompt.row, data.column_names) for prompt in answered]
        write_sheet(out, inputs, list(map(_cells, records)), data.known_columns, "model")
    elif out:
        unread_sign = sign_of_unread_calls(session.tokenizer)
        if unread_sign and any(unread_sign in record["answer"] for record in records):
            logger.warning(f"{UNREAD_CALLS}, so they are in `answer` and not in `tool_calls`.")
        lines = map(partial(_json_line, Path(out).expanduser().parent), records, answered)
        write_new_file(out, lambda file: file.writelines(lines))
    elif not stream:
        for record, each in zip(records, answered, strict=True):
            _show(record, each.pictures)
    if not stream or records[0]["finish"] == "stop":  # a streamed answer has said if it was cut off
        session.log_faults(records, sampling, raw, always=not stream)


def _is_diffusion(path: str) -> bool:
    folder = Path(path).expanduser()
    places = ("pytorch_lora_weights.safetensors", "transformer", "diffusers", "checkpoints/*/diffusers")
    return any(any(folder.glob(place)) for place in places) or is_pipeline(path)


def _answer(
    session: Session, asked: list[Prompt], sampling: Sampling, stream: bool, trim: Trim
) -> list[dict[str, Any]]:
    """Answers the prompts with each model. Returns a dict per answer, as written to `--out` in JSON."""
    records: list[dict[str, Any]] = []
    for prompt, sample in product(asked, range(1, sampling.n + 1)):
        records.append({"line": prompt.line, "prompt": prompt.text})
        if prompt.source:
            records[-1]["source"] = prompt.source
        if sampling.n > 1:
            records[-1]["sample"] = sample
    for name in session.names:
        engine = session.load(name)
        if stream and len(session.names) > 1:
            say(f"{name.capitalize() + ':':10}", end="")
        answers = session.answer(engine, [prompt.tokens for prompt in asked], sampling, stream, trim)
        del engine  # one model is in memory at a time
        for record, answer in zip(records, answers, strict=True):
            fields = session.record_of(answer, trim)
            prompt_text = session.tokenizer.decode(asked[answer.number].tokens)
            fields["tool_calls"] = parse_calls(fields["answer"], prompt_text)
            record.update({"base": fields} if name == "base" else fields)
    return records


def _json_line(folder: Path, record: dict[str, Any], prompt: Prompt) -> str:
    """The record, with all that training on it would need, if it lay in a file in `folder`."""
    images = [
        os.path.relpath(source, folder)
        if isinstance(source, str)
        else f"data:;base64,{base64.b64encode(source).decode()}"
        for source in (picture.source for picture in prompt.pictures)
    ]
    more: dict[str, Any] = {"images": images}
    if prompt.context:
        reply = {"role": "assistant", "content": record["answer"]}
        if calls := record["tool_calls"]:
            reply |= {"content": "", "tool_calls": [{"type": "function", "function": each} for each in calls]}
        earlier = [
            {key: each[key] for key in each if key != "images"}
            | {"content": each["content"].replace(IMAGE_MARK, IMAGE_TAG)}
            for each in prompt.context.messages
        ]
        more |= {"messages": [*earlier, reply], "tools": prompt.context.tools}
    return json.dumps(record | {key: more[key] for key in more if more[key]}, ensure_ascii=False) + "\n"


def _cells(record: dict[str, Any]) -> Cells:
    cells = {"prompt": record["prompt"]}
    for fields, prefix in ((record, ""), (record.get("base"), "base_")):
        if fields:
            cells[f"{prefix}answer"] = without_empty_thoughts(fields["answer"])
            cells |= {prefix + key: fields[key] for key in fields if key.startswith(("confidence", "finish"))}
    return cells | {key: record[key] for key in ("sample", "source", "line") if key in record}


def _show(record: dict[str, Any], pictures: Sequence[Picture]) -> None:
    answers = {"base": record["base"], "tuned": record} if "base" in record else {"answer": record}
    texts = {"prompt": record["prompt"]}
    if files := [picture.source for picture in pictures if isinstance(picture.source, str)]:
        texts["image"] = "\n".join(files)
    for label, fields in answers.items():
        texts[label] = fields["answer"] + ("" if fields["finish"] == "stop" else " [cut off]")
    say_labelled(texts)
