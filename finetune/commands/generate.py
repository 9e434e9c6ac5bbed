"""`finetune generate`: answers to one prompt, or to a file of them."""

import inspect
import json
import logging
from pathlib import Path
from typing import Any

from finetune.args import TEXT_SETTINGS
from finetune.build.base_model import is_pipeline
from finetune.config import MODEL_SETTINGS, READING_SETTINGS, require_known
from finetune.console import console_logging, say
from finetune.engine.sampler import Sampling
from finetune.errors import require
from finetune.inference.output import (
    as_csv,
    cells_of,
    require_new_file,
    say_labelled,
    wants_csv,
    write_new_file,
)
from finetune.inference.prompts import Prompt, PromptEncoder, read_tools
from finetune.inference.session import Session
from finetune.ranks.group import fail_on_all_ranks
from finetune.tasks.replies import UNREAD_CALLS, parse_calls, sign_of_unread_calls, without_empty_thoughts

logger = logging.getLogger(__name__)


@console_logging(to_stderr=True)
def generate(
    path: str,
    *,
    prompt: str = "",
    prompts: str = "",
    out: str = "",
    system: str = "",
    tools: str = "",
    raw: bool = False,
    compare: bool = False,
    base: str = "",
    base_dtype: str = "",
    max_tokens: int = Sampling.max_tokens,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    batch_size: int = Sampling.batch_size,
    pp_degree: int = 1,
    **settings: str,
) -> None:
    """Answer --prompt TEXT, or each prompt of --prompts FILE. docs/inference.md explains every option.

    PATH is a run folder, a checkpoint, a model folder or a Hub id. A diffusion model writes images or
    videos to the folder --out, and has the options in docs/diffusion.md.

    Args:
        prompt: one user message.
        prompts: a file of prompts.
        out: a new file for the answers: CSV if it is named so, or else JSON lines.
        system: a system prompt, in place of the run's.
        tools: a JSON list of tools, or data whose first row has some.
        raw: continue the text, with no chat template.
        compare: run the base model too.
        base: the base model, if it has moved.
        base_dtype: float8 or nf4, to fit a smaller card.
        max_tokens: the longest answer.
        temperature: 0 takes the likeliest token.
        top_p: sample among the likeliest tokens that add up to this share.
        batch_size: prompts answered at once.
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

    allowed = (*MODEL_SETTINGS, *READING_SETTINGS) if prompts else MODEL_SETTINGS
    require_known(settings, allowed, generate.__annotations__)
    require(bool(prompt) != bool(prompts), "--prompt TEXT", "or `--prompts FILE` is needed, and not both")
    for key in TEXT_SETTINGS:
        require(not (raw and settings.get(key)), f"--{key}", "cannot apply to --raw text. Remove one")
    is_csv = wants_csv(out)
    sampling = Sampling(max_tokens, temperature, top_p, seed, batch_size)
    session = Session(path, base, compare, pp_degree, base_dtype, settings)
    with fail_on_all_ranks():
        if out:
            require_new_file(out)
        data = session.saved.settings.data
        encoder = PromptEncoder(session.tokenizer, system, read_tools(tools), raw, data)
        if prompt and not raw:
            encoder.remind_of_context()
        asked = encoder.of_source(prompts, data) if prompts else [encoder.of_text(prompt)]

    records = _answer(session, asked, sampling, stream=not (prompts or out))
    if is_csv:
        inputs = [cells_of(prompt.row, data.column_names) for prompt in asked]
        write_new_file(out, as_csv(inputs, list(map(_cells, records))))
    elif out:
        unread_sign = sign_of_unread_calls(session.tokenizer)
        if unread_sign and any(unread_sign in record["answer"] for record in records):
            logger.warning(f"{UNREAD_CALLS}, so they are in `answer` and not in `tool_calls`.")
        write_new_file(out, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    elif prompts:
        for record in records:
            _show(record)


def _is_diffusion(path: str) -> bool:
    folder = Path(path).expanduser()
    places = ("pytorch_lora_weights.safetensors", "transformer", "diffusers", "checkpoints/*/diffusers")
    return any(any(folder.glob(place)) for place in places) or is_pipeline(path)


def _answer(session: Session, asked: list[Prompt], sampling: Sampling, stream: bool) -> list[dict[str, Any]]:
    """Answers the prompts with each model. Returns a dict per prompt, as written to `--out` in JSON."""
    records: list[dict[str, Any]] = [{"line": prompt.line, "prompt": prompt.text} for prompt in asked]
    for record, prompt in zip(records, asked, strict=True):
        if prompt.source:
            record["source"] = prompt.source
    for name in session.names:
        engine = session.load(name)
        if stream and len(session.names) > 1:
            say(f"{name.capitalize() + ':':10}", end="")
        answers = session.answer(engine, [prompt.tokens for prompt in asked], sampling, stream)
        del engine  # one model is in memory at a time
        for record, prompt, answer in zip(records, asked, answers, strict=True):
            text = session.tokenizer.decode(answer.tokens)
            calls = parse_calls(text, session.tokenizer.decode(prompt.tokens))
            fields = {"answer": text, "tool_calls": calls, "finish": answer.finish}
            record.update({"base": fields} if name == "base" else fields)
    return records


def _cells(record: dict[str, Any]) -> dict[str, str]:
    cells: dict[str, str] = {key: str(record[key]) for key in ("source", "line", "prompt") if key in record}
    for fields, prefix in ((record, ""), (record.get("base"), "base_")):
        if fields:
            cells[f"{prefix}answer"] = without_empty_thoughts(fields["answer"])
            cells[f"{prefix}finish"] = fields["finish"]
    return cells


def _show(record: dict[str, Any]) -> None:
    answers = {"base": record["base"], "tuned": record} if "base" in record else {"answer": record}
    texts = {"prompt": record["prompt"]}
    for label, fields in answers.items():
        texts[label] = fields["answer"] + ("" if fields["finish"] == "stop" else " [cut off]")
    say_labelled(texts)
