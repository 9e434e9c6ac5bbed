"""An export's README.md."""

import json
import logging
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from finetune.build.adapters import QUANTISED
from finetune.build.base_model import ModelSource
from finetune.data.findings import count_of
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError
from finetune.field_names import TEMPLATE_PART, Wording
from finetune.files import read_json
from finetune.inference.replies import BODY
from finetune.inference.saved import SavedModel
from finetune.monitoring.scores import caption, remarks, summary_table
from finetune.run.folder import StaleScores, read_scores
from finetune.run.record import DATA_SIZE, first_comparable_step
from finetune.run_dir import read_metrics

logger = logging.getLogger(__name__)

# --- The part of a model card that shows how to run the export, with the prompt built as in training.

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


# --- An export's README.md. It is built from a list of what may be told, so no path, key or row can slip in.

CARD = "README.md"
TOLD_SETTINGS = (
    *("data.system", "data.prompt_template", "data.columns.*", "data.eval_fraction", "data.too_long"),
    *("seq_len", "packs_per_step", "max_steps", "epochs", "seed", "param_dtype", "base_dtype"),
    *("lora.*", "optim.*", "max_norm", "preference.*"),
)
LIBRARIES = {"hf": "transformers", "peft": "peft", "mistral": "vllm", "gguf": "gguf"}
KINDS = {
    "hf": "A model",
    "peft": "A LoRA adapter",
    "mistral": "A Mistral-native model",
    "gguf": "A GGUF model",
}
LICENCE_FORMS = {
    "license": r"[\w.+-]{1,80}",
    "license_name": r"[\w.+-]{1,80}",
    "license_link": r"https://[\w./#%~+-]+",
}


def write_card(folder: Path, name: str, saved: SavedModel, format: str, commands: list[str]) -> None:
    """`folder` holds the rest of the export. `commands` run a GGUF file."""
    base = _base_of(saved)
    licence = _licence_of(base) if base else {}
    front: dict[str, Any] = {"library_name": LIBRARIES[format], "pipeline_tag": "text-generation", **licence}
    if base and base.commit:
        front["base_model"] = base.name
        origin = f"[`{base.name}`](https://huggingface.co/{base.name}), at commit `{base.commit}`"
    else:
        origin = f"the local model {_plain((base.folder if base else Path(saved.base_name)).name)}"
    if base and base.commit and saved.base_name:
        front["base_model_relation"] = "adapter" if format == "peft" else "finetune"
    verb = "tuned" if saved.base_name else "converted"
    terms = licence.get("license_name") or licence.get("license")
    sections = [
        f"---\n{yaml.safe_dump(front | {'tags': ['lean-finetune']}, sort_keys=False)}---",
        f"# {_plain(name)}",
        f"{KINDS[format]}, {verb} from {origin}.",
        f"The base's licence is `{terms}`." if terms else "The base's licence is not known.",
        *usage(folder, saved, base, format, commands),
        *_scores(saved),
        *_training(saved),
    ]
    (folder / CARD).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _plain(text: str) -> str:
    """For Markdown, outside code."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"[\\`*_\[\]<>&|#$~@]|:(?=//)", r"\\\g<0>", line)


def _base_of(saved: SavedModel) -> ModelSource | None:
    """None if it has gone, as a full fine-tune's may."""
    with suppress(UserError):
        return saved.base if saved.base_name else saved.whole
    return None


def _licence_of(base: ModelSource) -> dict[str, str]:
    """As the front matter of its own card has it."""
    from huggingface_hub import hf_hub_download, metadata_load

    try:
        card = base.folder / CARD
        if base.commit and not card.is_file():
            card = Path(hf_hub_download(base.name, CARD, revision=base.commit))
        stated = metadata_load(card) or {}
    except Exception:  # the client raises its own, the operating system's, and its HTTP and YAML libraries'
        stated = {}
    if isinstance(stated.get("license"), list) and len(stated["license"]) == 1:
        stated["license"] = stated["license"][0]
    link = stated.get("license_link")
    if base.commit and isinstance(link, str) and "://" not in link:  # a file of the base's repository
        stated["license_link"] = f"https://huggingface.co/{base.name}/blob/{base.commit}/{link}"
    licence = {
        key: stated[key]
        for key, form in LICENCE_FORMS.items()
        if isinstance(stated.get(key), str) and re.fullmatch(form, stated[key])
    }
    if "license" not in licence:
        logger.info(f"Found no licence for the base model. Add it to {CARD} before you publish")
        return {}
    return licence


def _scores(saved: SavedModel) -> list[str]:
    """Only those of the exported weights, on unseen prompts."""
    origin = saved.origin
    if not origin.record or not origin.checkpoint:
        return []
    losses = {row["step"]: row["eval_loss"] for row in read_metrics(origin.checkpoint / "state", "eval")}
    step = origin.record["step"]
    lines = []
    if step in losses and origin.settings.get("base_dtype") not in QUANTISED:
        has_start = step and 0 in losses and not first_comparable_step(origin.record.get("extra", {}))
        before = f", from {losses[0]:.4f} before training" if has_start else ""
        lines.append(f"Held-out loss: {losses[step]:.4f}{before}.")
    try:
        result = read_scores(origin.run_dir, origin.checkpoint) if origin.run_dir else None
    except StaleScores as error:
        logger.info(f"{error}, so the card leaves them out")
        result = None
    if result and _is_of_trained_weights(result) and not result.get("trained_on"):
        lines += _evaluation(result)
    return ["## Scores", *(lines if lines and saved.is_as_trained else ["These weights were not scored."])]


def _is_of_trained_weights(result: dict[str, Any]) -> bool:
    """Earlier releases did not say. These two options could change the weights."""
    return result["ties"].get("is_as_trained", not result["options"].keys() & {"base", "base_dtype"})


def _evaluation(result: dict[str, Any]) -> list[str]:
    """Only figures: labels and mistakes are cells of the user's rows, and a file's name may be private."""
    result = result | {"data": [{"name": "eval data", "rows": sum(each["rows"] for each in result["data"])}]}
    table = summary_table(result)
    header = table.header or ["", "tuned"]
    rows = [header, ["---"] * len(header), *table.rows]
    if "majority_baseline" in result:
        result = result | {"majority_baseline": result["majority_baseline"] | {"label": "the same"}}
    drawn = "\n".join(f"| {' | '.join(map(_plain, row))} |" for row in rows)
    return [_plain(caption(result)), drawn, *map(_plain, remarks(result))]


def _training(saved: SavedModel) -> list[str]:
    record = saved.origin.record
    if not record:
        return []
    facts = f"Trained with lean-finetune for {count_of(record['step'], 'step')}"
    facts += f" ({record['epochs_done']:,.2f} epochs)"
    size = record.get("extra", {}).get(DATA_SIZE)  # earlier releases did not store it
    if size:
        facts += f", on {count_of(size['rows'], 'row')} of {size['tokens']:,} tokens"
        facts += (
            f", {size['trained_tokens']:,} of them trained. Held out: {count_of(size['eval_rows'], 'row')}"
        )
    if saved.origin.settings.get("resume.path"):
        facts += ". It started from the weights of an earlier run, whose data and settings are not told here"
    told = {
        key: value
        for key, value in saved.origin.settings.items()
        if any(fnmatchcase(key, pattern) for pattern in TOLD_SETTINGS) and value not in (None, "", [])
    }
    for switch in ("lora.enable", "preference.loss"):  # the rest of its group counts only if it is on
        if not told.get(switch):
            group = switch.partition(".")[0]
            told = {key: value for key, value in told.items() if key == switch or not key.startswith(group)}
    if told.get("preference.loss") != "simpo":
        told.pop("preference.gamma", None)
    lines = [f"{key}: {_as_yaml(value)}" for key, value in told.items()]
    return ["## Training", f"{facts}.", "\n".join(["```yaml", *lines, "```"])]


def _as_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)
