"""`finetune generate`: answers to one prompt, or to a file of them."""

import json
from pathlib import Path
from typing import Any

from finetune.args import require
from finetune.build.hub import is_pipeline
from finetune.inference.prompts import PromptEncoder, read_tools, remind_of_context
from finetune.inference.sampling import Sampling
from finetune.inference.scoring import parse_calls
from finetune.inference.session import (
    MODEL_SETTINGS,
    Session,
    require_known,
    require_new_file,
    say,
    say_labelled,
    write_new_file,
)
from finetune.ranks.distributed import together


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
    """
    defaults = generate.__kwdefaults__ or {}
    given = {key: value for key, value in locals().items() if value != defaults.get(key, value)} | settings
    places = ("pytorch_lora_weights.safetensors", "transformer", "diffusers", "checkpoints/*/diffusers")
    if any(any(Path(path).expanduser().glob(place)) for place in places) or is_pipeline(path):
        require(
            not base_dtype, "--base_dtype", "is for language models. A diffusion model takes --param_dtype"
        )
        from finetune.inference.media import generate_media

        return generate_media(path, given)
    require_known(settings, MODEL_SETTINGS + ("data.columns",) * bool(prompts), generate.__annotations__)
    require(bool(prompt) != bool(prompts), "--prompt TEXT", "or `--prompts FILE` is needed, and not both")
    sampling = Sampling(max_tokens, temperature, top_p, seed, batch_size)
    session = Session(path, base, compare, pp_degree, base_dtype, settings)
    with together():
        if out:
            require_new_file(out)
        encoder = PromptEncoder(session.tokenizer, system, read_tools(tools), raw)
        if not (prompts or raw):
            remind_of_context(session.saved.settings.data, system, tools)
        columns = session.saved.settings.data.columns
        asked = encoder.of_file(Path(prompts).expanduser(), columns) if prompts else [encoder.of_text(prompt)]

    stream = not (prompts or out)
    records: list[dict[str, Any]] = [{"line": each.line, "prompt": each.text} for each in asked]
    for name in session.names:
        runner = session.load(name)
        if stream and compare:
            say(f"{name.capitalize() + ':':10}", end="")
        answers = session.answer(runner, [each.tokens for each in asked], sampling, stream)
        del runner  # one model is in memory at a time
        for record, answer in zip(records, answers, strict=True):
            text = session.tokenizer.decode(answer.tokens)
            fields = {"answer": text, "tool_calls": parse_calls(text), "finish": answer.finish}
            record.update({"base": fields} if name == "base" else fields)

    if out:
        write_new_file(out, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    elif not stream:
        for record in records:
            answers_of = {"base": record["base"], "tuned": record} if compare else {"answer": record}
            texts = {
                name: a["answer"] + " [cut off]" * (a["finish"] != "stop") for name, a in answers_of.items()
            }
            say_labelled({"prompt": record["prompt"], **texts})
