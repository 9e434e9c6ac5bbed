"""`eval`'s scores as tables of plain text, for the terminal, the report and the card."""

import math
from pathlib import PurePath
from typing import Any, NamedTuple

from finetune.data.findings import count_of

Z = 1.959963984540054  # 95% of a normal distribution lies within this many deviations
MEANS = {
    "loss": "Loss",
    "perplexity": "Perplexity",
    "nll_loss": "Supervised loss",
    "rewards/chosen": "Chosen reward",
    "rewards/rejected": "Rejected reward",
    "rewards/margins": "Margin",
}
COUNTS = {
    "logps/accuracies": "Chosen is likelier",
    "rewards/accuracies": "Ranked rightly",
    "accuracy": "Accuracy",
    "no_label": "No label",
    "parses": "Valid JSON",
    "exact_answers": "Exact answers",
    "right_calls": "Right tool calls",
    "exact_calls": "Exact tool calls",
    "cut_off": "Cut off",
}
INTERVAL = "95% interval"
WITH_INTERVAL = ("rewards/accuracies", "accuracy", "exact_answers", "right_calls", "exact_calls")
HIDDEN_IF_ZERO = ("no_label", "cut_off")
SHOWN_THRESHOLDS = (0.5, 0.7, 0.9, 0.99)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]  # most important first, since the terminal shows only the top rows
    text_columns: int = 1  # how many leading columns hold text. The rest hold right-aligned figures


def share(count: int, total: int) -> dict[str, Any]:
    """A count out of a total, with Wilson's 95% interval, which also holds for few rows."""
    if not total:
        return {"count": 0, "of": 0, "share": None, "interval": None}
    centre = (count + Z**2 / 2) / (total + Z**2)
    margin = Z * math.sqrt(count * (total - count) / total + Z**2 / 4) / (total + Z**2)
    interval = [round(abs(centre - margin), 6), round(centre + margin, 6)]
    return {"count": count, "of": total, "share": count / total, "interval": interval}


def summary_table(result: dict[str, Any]) -> Table:
    """The overall scores, with a column for the tuned model, and for the base if it was scored."""
    names = [name for name in ("base", "tuned") if name in result]
    models = [result[name] for name in names]
    rows = [[MEANS[key], *(f"{model[key]:.4f}" for model in models)] for key in MEANS if key in models[0]]
    if result.get("trained_on") and rows:
        rows[0][0] = "Training loss"
    if "reward" in models[0]:
        rows.append(["Reward", *(_mean(model["reward"]) for model in models)])
        parts = models[0]["rewards"] if len(models[0]["rewards"]) > 1 else []
        rows += [[f"Reward: {name}", *(_mean(model["rewards"][name]) for model in models)] for name in parts]
    for key, title in COUNTS.items():
        if key in models[0] and not _is_redundant(key, models):
            rows.append([title, *(_count(model[key]) for model in models)])
            if key in WITH_INTERVAL:
                rows.append([INTERVAL, *(_interval(model[key]) for model in models)])
    return Table("Overall", ["", *names] if len(names) > 1 else [], rows)


def _is_redundant(key: str, models: list[dict[str, Any]]) -> bool:
    is_free_text = "labels" not in models[0] and "fields" not in models[0]
    if key == "accuracy":
        return is_free_text  # for free text, accuracy is just the sum of the other counts
    if key == "exact_answers" and not is_free_text:
        return all(model[key]["count"] == model["accuracy"]["count"] for model in models)
    return key in HIDDEN_IF_ZERO and not any(model[key]["count"] for model in models)


def headline(result: dict[str, Any]) -> str:
    """The tuned model's accuracy, if it answered unseen prompts."""
    accuracy = result["tuned"].get("accuracy")
    return _count(accuracy) if accuracy and not result.get("trained_on") else ""


def caption(result: dict[str, Any]) -> str:
    """One line with the step, the rows, the data files' names without their folders, and eval's flags."""
    sources = [f"{count_of(each['rows'], 'row')} of {PurePath(each['name']).name}" for each in result["data"]]
    data = " and ".join(sources)
    flags = " ".join(f"--{key} {value or repr(value)}" for key, value in result["options"].items())
    return f"Step {result['step']}, on {data}" + (f", with {flags}." if flags else ".")


def remarks(result: dict[str, Any]) -> list[str]:
    """Sentences that go below the summary table."""
    lines = []
    for each in result["tuned"].get("thresholds", []):
        if each["confidence"] in SHOWN_THRESHOLDS and each["rows"]["count"]:
            rows, right = (_percent(each[key]["share"]) for key in ("rows", "right"))
            lines.append(
                f"Confidence at {each['confidence']} or more: {rows}% of the rows, "
                f"{right}% right ({_interval(each['right'])})."
            )
    if result.get("reference") == "base":
        lines.append("Rewards are gains over the base model, so its own are 0 and rank nothing.")
    elif result.get("reference"):
        lines.append(f"Rewards are gains over the {result['reference']} that the run started from.")
    if "majority_baseline" in result:
        baseline = result["majority_baseline"]
        lines.append(
            f"Majority baseline: {_count(baseline)}, by always answering {baseline['label']}, "
            f"the commonest label in {baseline['commonest_in']}."
        )
        best = baseline["best_single_label"]
        if best["count"] > baseline["count"]:
            lines.append(f"The commonest label in the scored rows would get {_count(best)}.")
    if result.get("trained_on"):
        trained = count_of(result["trained_on"], "row")
        lines.append(f"The model was trained on the prompts of {trained} here, so no figure is held out.")
    if result.get("left_out"):
        left_out = count_of(result["left_out"], "row")
        lines.append(f"Left out: {left_out} whose prompts the model was trained on.")
    return lines


def detail_tables(result: dict[str, Any]) -> list[Table]:
    """The tuned model's scores by label and field, and its commonest errors. Omits empty tables."""
    tuned = result["tuned"]
    fields = sorted(tuned.get("fields", {}).items(), key=lambda item: item[1]["share"])
    field_rows = [[name, _count(field), _interval(field)] for name, field in fields]
    label_rows = _label_rows(tuned.get("labels", {}))
    confusions = [[row["expected"], row["answer"], str(row["count"])] for row in tuned.get("confusions", [])]
    others = [[row["answer"] or "(nothing)", str(row["count"])] for row in tuned.get("other_answers", [])]
    tables = [
        Table("Labels, worst first", ["Label", "Precision", INTERVAL, "Recall", INTERVAL], label_rows),
        Table("Fields, worst first", ["Field", "Accuracy", INTERVAL], field_rows),
        Table("Commonest confusions", ["Expected", "Answered", "Times"], confusions, text_columns=2),
        Table("Commonest answers that are no label", ["Answer", "Times"], others),
    ]
    return [table for table in tables if table.rows]


def _label_rows(labels: dict[str, Any]) -> list[list[str]]:
    """Precision and recall by label, lowest F1 first. Omits labels that were never expected or answered."""
    ranked = []
    for name, label in labels.items():
        precision, recall = label["precision"], label["recall"]
        uses = precision["of"] + recall["of"]
        if uses:
            f1 = 2 * recall["count"] / uses
            row = [name, _count(precision), _interval(precision), _count(recall), _interval(recall)]
            ranked.append((f1, -uses, row))
    return [row for _, _, row in sorted(ranked)]


def _mean(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _count(part: dict[str, Any]) -> str:
    if not part["of"]:
        return "-"
    return f"{part['count']}/{part['of']} ({_percent(part['count'] / part['of'])}%)"


def _interval(part: dict[str, Any]) -> str:
    if not part["of"]:
        return "-"
    low, high = share(part["count"], part["of"])["interval"]
    return f"{_percent(low)}-{_percent(high)}%"


def _percent(part: float) -> str:
    """A fraction as a percentage, which reads 0 or 100 only if it is exactly that."""
    if 0 < part < 0.01 or 0.99 < part < 1:
        return f"{min(max(100 * part, 0.1), 99.9):.1f}"
    return f"{100 * part:.0f}"
