"""An export's README.md. It is built from a list of what may be told, so no path, key or row can slip in."""

import json
import logging
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from finetune.build.hub import ModelSource
from finetune.build.quantise import QUANTISED
from finetune.data.findings import count_of
from finetune.errors import UserError
from finetune.export.usage import quoted, usage
from finetune.inference.saved import SavedModel
from finetune.monitoring.score_tables import caption, remarks, summary_table
from finetune.run.eval_history import first_comparable_step
from finetune.run.folder import read_metrics
from finetune.run.record import DATA_SIZE
from finetune.run.scores import StaleScores, read_scores

logger = logging.getLogger(__name__)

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
