"""The paragraphs of a model card that show how to run the export, with the prompt built as in training."""

import re
from contextlib import suppress

from finetune.build.base_model import ModelSource
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError
from finetune.export.programs import auto_class
from finetune.export.tokenizer import string_literal
from finetune.field_names import TEMPLATE_PART, Wording
from finetune.files import read_json
from finetune.inference.saved import SavedModel
from finetune.tasks.replies import BODY

CODE = """{imports}

MODEL = "."  # this folder
tokenizer = {encoder}.from_pretrained(MODEL)
{load}

{encode}
output = model.generate(
    **inputs, max_new_tokens=256, do_sample=False, repetition_penalty=1.0, eos_token_id={stops}
)
answer = output[0, inputs["input_ids"].shape[1] :].tolist()
{cut}print(tokenizer.decode(answer, skip_special_tokens=True))"""
LOAD_ADAPTER = """config = PeftConfig.from_pretrained(MODEL)
base = {auto}.from_pretrained({base})
model = PeftModel.from_pretrained(base, MODEL, config=config)"""
ENCODE_TEXT = 'inputs = tokenizer("The start of a text", return_tensors="pt")'
ENCODE_CHAT = """
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)"""
LAST_MESSAGE = """start = max((place for place, token in enumerate(answer) if token == {body_id}), default=0)
answer = answer[start:]  # the last message, without its channel's name
"""


def in_transformers(saved: SavedModel, tokenizer: Tokenizer, is_adapter: bool) -> list[str]:
    source = saved.whole or base_of(saved)
    auto = auto_class(source.args if source else None)
    has_images = bool(saved.settings.data.image_size)
    encoder = "AutoProcessor" if has_images else "AutoTokenizer"
    imports = f"from transformers import {auto}, {encoder}"
    load = f"model = {auto}.from_pretrained(MODEL)"
    notes = []
    if is_adapter:
        base = "config.base_model_name_or_path, revision=config.revision"
        if source and source.native:
            base = '"base"'
            notes = ["The base is in Mistral's format. Convert it first: `finetune export BASE base`."]
        if source and "mxfp4" in str(read_json(source.folder / "config.json").get("quantization_config")):
            imports += ", Mxfp4Config"
            base += ", quantization_config=Mxfp4Config(dequantize=True)"
        imports = f"from peft import PeftConfig, PeftModel\n{imports}"
        load = LOAD_ADAPTER.format(auto=auto, base=base)

    data = saved.settings.data
    is_chat = tokenizer.can_chat and (data.instruct_data or not data.data or any(data.wording))
    encode = _messages(data.wording, has_images) + ENCODE_CHAT if is_chat else ENCODE_TEXT
    body_id = tokenizer.token_id(BODY)  # only gpt-oss has this token
    cut = "" if body_id is None else LAST_MESSAGE.format(body_id=body_id)
    code = CODE.format(
        imports=imports, encoder=encoder, load=load, encode=encode, stops=tokenizer.stop_ids, cut=cut
    )
    return [*notes, code_block("python", code), *dtype_advice(saved)]


def in_shell(commands: list[str], wording: Wording) -> list[str]:
    request = ["Build each request as in training:", code_block("python", _messages(wording))]
    return ["In this folder:", code_block("bash", "\n".join(commands)), *(request if any(wording) else [])]


def dtype_advice(saved: SavedModel) -> list[str]:
    dtype = saved.needed_dtype
    return [f"Load it in {dtype}. A coarser dtype loses much of the training."] if dtype else []


def base_of(saved: SavedModel) -> ModelSource | None:
    """The base model, or the model itself if it was not tuned. None if the base cannot be found."""
    with suppress(UserError):
        return saved.base if saved.base_name else saved.whole
    return None


def code_block(language: str, code: str) -> str:
    return f"```{language}\n{code}\n```"


def quoted(text: str) -> str:
    """One line that Python and YAML both read as `text`, and that cannot end a block of code."""
    return re.sub("``+", lambda run: "\\x60" * len(run[0]), string_literal(text))


def _messages(wording: Wording, has_images: bool = False) -> str:
    lines = ['prompt = "Your question"']
    if wording.template:
        cells = ", ".join(f'{quoted(name)}: "..."' for name in dict.fromkeys(wording.cells))
        lines = [f"row = {{{cells}}}", f"prompt = {_as_sum(wording.template)}"]
    if has_images:
        lines.append('prompt = [{"type": "image", "path": "image.jpg"}, {"type": "text", "text": prompt}]')
    system = [f'    {{"role": "system", "content": {quoted(wording.system)}}},'] if wording.system else []
    return "\n".join([*lines, "messages = [", *system, '    {"role": "user", "content": prompt},', "]"])


def _as_sum(template: str) -> str:
    """Python code that fills `template` by concatenation. `str.format` would misread names like `a.b`."""

    def literal(text: str) -> list[str]:
        return [quoted(text.replace("{{", "{").replace("}}", "}"))] if text else []

    terms = []
    start = 0
    for part in TEMPLATE_PART.finditer(template):
        if part["name"]:
            terms += [*literal(template[start : part.start()]), f"row[{quoted(part['name'])}]"]
            start = part.end()
    return " + ".join(terms + literal(template[start:]))
