"""The part of a model card that shows how to run the export, with the prompt built as in training."""

import json
import re
from pathlib import Path

from finetune.build.hub import ModelSource
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.field_names import TEMPLATE_PART, Wording
from finetune.inference.harmony import BODY
from finetune.inference.saved import SavedModel
from finetune.json_file import read_json

START = """MODEL = "."  # this folder
tokenizer = AutoTokenizer.from_pretrained(MODEL)"""
NAMED_BASE = "config.base_model_name_or_path, revision=config.revision"
LOAD_ADAPTER = """config = PeftConfig.from_pretrained(MODEL)
base = {auto}.from_pretrained({base})
model = PeftModel.from_pretrained(base, MODEL, config=config)"""
ENCODE_CHAT = """inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""
GENERATE = """output = model.generate(
    **inputs, max_new_tokens=256, do_sample=False, repetition_penalty=1.0, eos_token_id={stops}
)
answer = output[0, inputs["input_ids"].shape[1] :].tolist()"""
LAST_MESSAGE = """start = max((place for place, token in enumerate(answer) if token == {body_id}), default=0)
answer = answer[start:]  # the last message, without its channel's name"""
PRINT = "print(tokenizer.decode(answer, skip_special_tokens=True))"


def quoted(text: str) -> str:
    """One line that Python and YAML both read as `text`, and that cannot end a block of code."""
    literal = json.dumps(text, ensure_ascii=False)
    literal = re.sub("``+", lambda run: "\\x60" * len(run[0]), literal)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in literal)


def usage(
    folder: Path, saved: SavedModel, base: ModelSource | None, format: str, commands: list[str]
) -> list[str]:
    """Its paragraphs."""
    data = saved.settings.data
    is_chat = bool(data.instruct_data or not data.data or any(data.wording))
    paragraphs = ["## Use"]
    if format == "peft" and base and base.native:
        paragraphs.append("The base is in Mistral's format. Convert it first: `finetune export BASE base`.")
    if format in ("hf", "peft"):
        is_chat = is_chat and (folder / "chat_template.jinja").is_file()
        code = _in_transformers(saved.whole or base, data.wording, format, is_chat)
        paragraphs.append(_block("python", [*code, *_answering(saved.tokenizer())]))
    else:
        paragraphs += ["In this folder:", _block("bash", commands or _native_commands(folder))]
        if any(data.wording):
            paragraphs += ["Build each request as in training:", _block("python", _messages(data.wording))]
    if saved.needed_dtype and format != "gguf":
        paragraphs.append(f"Load it in {saved.needed_dtype}. A coarser dtype loses much of the training.")
    if data.wording.answers:
        paragraphs.append("The answer is a JSON object, with the keys in `data.columns.completion`.")
    return paragraphs


def _block(language: str, lines: list[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def _in_transformers(source: ModelSource | None, wording: Wording, format: str, is_chat: bool) -> list[str]:
    auto = "AutoModelForImageTextToText" if source and source.args.wrapper else "AutoModelForCausalLM"
    imports = [f"from transformers import {auto}, AutoTokenizer"]
    load = f"model = {auto}.from_pretrained(MODEL)"
    if format == "peft":
        base = '"base"' if source and source.native else NAMED_BASE
        if source and "mxfp4" in str(read_json(source.folder / "config.json").get("quantization_config")):
            imports[0] += ", Mxfp4Config"
            base += ", quantization_config=Mxfp4Config(dequantize=True)"
        imports.insert(0, "from peft import PeftConfig, PeftModel")
        load = LOAD_ADAPTER.format(auto=auto, base=base)
    ask = ['inputs = tokenizer("The start of a text", return_tensors="pt")']
    if is_chat:
        ask = [*_messages(wording), ENCODE_CHAT]
    return [*imports, "", START, load, "", *ask]


def _answering(tokenizer: Tokenizer) -> list[str]:
    lines = [GENERATE.format(stops=tokenizer.stop_ids)]
    body_id = tokenizer.token_id(BODY)  # gpt-oss's
    if body_id is not None:
        lines.append(LAST_MESSAGE.format(body_id=body_id))
    return [*lines, PRINT]


def _messages(wording: Wording) -> list[str]:
    lines = ['prompt = "Your question"']
    if wording.template:
        cells = ", ".join(f'{quoted(name)}: "..."' for name in dict.fromkeys(wording.cells))
        lines = [f"row = {{{cells}}}", f"prompt = {' + '.join(_terms(wording.template))}"]
    system = [f'    {{"role": "system", "content": {quoted(wording.system)}}},'] if wording.system else []
    return [*lines, "messages = [", *system, '    {"role": "user", "content": prompt},', "]"]


def _terms(template: str) -> list[str]:
    """The template as a sum of strings. `str.format` would misread names such as `a.b` or `0`."""
    terms = []
    start = 0
    for part in TEMPLATE_PART.finditer(template):
        if part["name"]:
            terms += [_literal(template[start : part.start()]), f"row[{quoted(part['name'])}]"]
            start = part.end()
    return [term for term in [*terms, _literal(template[start:])] if term != '""']


def _literal(text: str) -> str:
    return quoted(text.replace("{{", "{").replace("}}", "}"))


def _native_commands(folder: Path) -> list[str]:
    commands = ["finetune chat ."]
    if not (folder / "tokenizer.json").is_file():  # it needs one of Mistral's tokenizers
        commands.append("mistral-chat . --instruct --max_tokens 256 --temperature 0")
    return commands
