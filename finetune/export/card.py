"""An export's README.md. Only allow-listed settings and figures appear, so no path, key or row can leak."""

import json
import logging
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from finetune.build.adapters import QUANTISED
from finetune.build.base_model import ModelSource
from finetune.data.findings import count_of
from finetune.export.targets import Target
from finetune.export.usage import base_of, code_block, quoted
from finetune.inference.saved import SavedModel
from finetune.monitoring.scores import caption, remarks, summary_table
from finetune.run.folder import StaleScores, read_scores
from finetune.run.record import DATA_SIZE, first_comparable_step
from finetune.run_dir import read_metrics

logger = logging.getLogger(__name__)

CARD = "README.md"
JSON_ANSWER = "The answer is a JSON object, with the keys in `data.columns.completion`."
SHOWN_SETTINGS = (
    *("data.system", "data.prompt_template", "data.columns.*", "data.eval_fraction", "data.too_long"),
    *("seq_len", "packs_per_step", "max_steps", "epochs", "seed", "param_dtype", "base_dtype"),
    *("lora.*", "optim.*", "max_norm", "preference.*", "data.image_size"),
    *(f"reinforcement.{key}" for key in ("prompts", "samples", "max_tokens", "loss", "beta")),
)
# How the card names the scored data, as file names may be private. Keyed by whether it was the run's own.
SCORED_DATA = {
    True: "eval data",
    False: "other data than the run's own held-out rows",
    None: "data that may differ from the run's own held-out rows",  # earlier releases did not record which
}
LICENCE_FORMS = {
    "license": r"[\w.+-]{1,80}",
    "license_name": r"[\w.+-]{1,80}",
    "license_link": r"https://[\w./#%~+-]+",
}


def write_card(folder: Path, name: str, target: Target) -> None:
    """Writes the model card into `folder`, which must already hold the rest of the export."""
    saved = target.saved
    base = base_of(saved)
    licence = _licence_of(base) if base else {}
    front: dict[str, Any] = {"library_name": target.library, "pipeline_tag": "text-generation", **licence}
    if base and base.commit:
        front["base_model"] = base.name
        if saved.base_name:
            front["base_model_relation"] = "adapter" if target.is_adapter else "finetune"
        origin = f"[`{base.name}`](https://huggingface.co/{base.name}), at commit `{base.commit}`"
    else:
        origin = f"the local model {_plain((base.folder if base else Path(saved.base_name)).name)}"
    verb = "tuned" if saved.base_name else "converted"
    terms = licence.get("license_name") or licence.get("license")
    sections = [
        f"---\n{yaml.safe_dump(front | {'tags': ['lean-finetune']}, sort_keys=False)}---",
        f"# {_plain(name)}",
        f"{target.title}, {verb} from {origin}.",
        f"The base's licence is `{terms}`." if terms else "The base's licence is not known.",
        "## Use",
        *target.usage(folder, name),
        *([JSON_ANSWER] if target.wording.answers else []),
        *_scores(saved),
        *_training(saved),
    ]
    (folder / CARD).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _plain(text: str) -> str:
    """`text` on one line, escaped for use in Markdown outside code blocks."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"[\\`*_\[\]<>&|#$~@]|:(?=//)", r"\\\g<0>", line)


def _licence_of(base: ModelSource) -> dict[str, str]:
    """The licence fields in the front matter of the base model's card. Empty if it states no licence."""
    from huggingface_hub import hf_hub_download, metadata_load

    try:
        card = base.folder / CARD
        if base.commit and not card.is_file():
            card = Path(hf_hub_download(base.name, CARD, revision=base.commit))
        stated = metadata_load(card) or {}
    except Exception:  # the Hub client can raise its own, OS, HTTP and YAML errors
        stated = {}
    if isinstance(stated.get("license"), list) and len(stated["license"]) == 1:
        stated["license"] = stated["license"][0]
    link = stated.get("license_link")
    if base.commit and isinstance(link, str) and "://" not in link:  # a path within the base's repository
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
    """The card's Scores section. It shows only scores of the exported weights, on unseen prompts."""
    origin = saved.origin
    if not origin.record:
        return []
    name = "reward" if origin.settings.get("reinforcement.rewards") else "loss"
    rows = read_metrics(origin.checkpoint / "state", "eval")
    losses = {row["step"]: row[f"eval_{name}"] for row in rows if row.get(f"eval_{name}") is not None}
    step = origin.record["step"]
    lines = []
    if step in losses and origin.settings.get("base_dtype") not in QUANTISED:
        has_start = step and 0 in losses and not first_comparable_step(origin.record.get("extra", {}))
        before = f", from {losses[0]:.4f} before training" if has_start else ""
        lines.append(f"Held-out {name}: {losses[step]:.4f}{before}.")
    try:
        lines += _evaluation(read_scores(origin.run_dir, origin.checkpoint) if origin.run_dir else None)
    except StaleScores as error:
        logger.info(f"{error}, so the card leaves them out")
    return ["## Scores", *(lines if lines and saved.is_as_trained else ["These weights were not scored."])]


def _evaluation(result: dict[str, Any] | None) -> list[str]:
    """The card's lines for `finetune eval`. Figures only: labels and mistakes would reveal the data."""
    if not result or result.get("trained_on"):
        return []
    # Earlier releases did not store `is_as_trained`. Either option below may have changed the weights.
    if not result["ties"].get("is_as_trained", not result["options"].keys() & {"base", "base_dtype"}):
        return []
    name = SCORED_DATA[result["ties"].get("is_own_data")]
    result["data"] = [{"name": name, "rows": sum(each["rows"] for each in result["data"])}]
    if "majority_baseline" in result:
        result["majority_baseline"]["label"] = "the same"
    table = summary_table(result)
    header = table.header or ["", "tuned"]
    rows = [f"| {' | '.join(map(_plain, row))} |" for row in [header, ["---"] * len(header), *table.rows]]
    return [_plain(caption(result)), "\n".join(rows), *map(_plain, remarks(result))]


def _training(saved: SavedModel) -> list[str]:
    record = saved.origin.record
    if not record:
        return []
    facts = f"Trained with lean-finetune for {count_of(record['step'], 'step')}"
    facts += f" ({record['epochs_done']:,.2f} epochs)"
    size = record.get("extra", {}).get(DATA_SIZE)  # earlier releases did not store it
    judges = [name for name in ("rewards", "teacher") if saved.origin.settings.get(f"reinforcement.{name}")]
    if size:
        facts += f", on {count_of(size['rows'], 'row')} of {size['tokens']:,} tokens"
        facts += "" if judges else f", {size['trained_tokens']:,} of them trained"
        facts += f". Held out: {count_of(size['eval_rows'], 'row')}"
    if judges:  # they are not named, as their names may be local paths
        facts += f". It learnt from its own answers, judged by its {' and '.join(judges)}"
    if saved.origin.settings.get("resume.path"):
        facts += ". It started from the weights of an earlier run, whose data and settings are not shown here"
    settings = saved.origin.settings
    unused = ["preference.gamma"] if settings.get("preference.loss") != "simpo" else []
    unused += [] if judges else [key for key in settings if key.startswith("reinforcement.")]
    for group, switch in (("lora.", "lora.enable"), ("preference.", "preference.loss")):
        if not settings.get(switch):
            unused += [key for key in settings if key.startswith(group) and key != switch]
    lines = [
        f"{key}: {_as_yaml(value)}"
        for key, value in settings.items()
        if any(fnmatchcase(key, pattern) for pattern in SHOWN_SETTINGS)
        and key not in unused
        and value not in (None, "", [])
    ]
    return ["## Training", f"{facts}.", code_block("yaml", "\n".join(lines))]


def _as_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)
