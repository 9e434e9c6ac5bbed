"""Whether lost rows, an empty source or a setting that no row uses stop the run."""

from finetune.data.accounts import Account, Datasets
from finetune.data_args import DataArgs
from finetune.errors import UserError, did_you_mean
from finetune.field_names import GETS_TEMPLATE, mapping_note

FEW_ROWS = 3  # in a file of a handful of rows, losing this many is not "most of the data"


class DataError(UserError):
    """It carries all that was read, for `check` to show."""

    def __init__(self, message: str, datasets: Datasets | None = None) -> None:
        super().__init__(message)
        self.datasets = datasets

    def __reduce__(self) -> tuple:
        return type(self), self.args  # a pickled memory map would be a copy of all the tokens


def why_unusable(datasets: Datasets, data: DataArgs, complete: bool) -> str:
    """Nothing, if training can start."""
    findings = [finding for account in datasets.accounts for finding in account.findings]
    stopping = ("fatal", "bad") if data.on_error == "stop" else ("fatal",)
    kinds = {finding.kind for finding in findings if finding.kind in stopping}
    if kinds:
        can_skip = kinds == {"bad"} and all(len(account.source.rows) for account in datasets.accounts)
        hint = ", or leave them out with `data.on_error: skip`" if can_skip else ""
        return f"The data has bad rows. Fix each as it says{hint}.\n{datasets.problems(stopping, complete)}"

    for account in datasets.accounts:
        headline = _why_too_few_rows(account)
        if headline:
            causes = Datasets(accounts=[account]).problems(("fatal", "bad", "dropped", "rejected"), complete)
            return f"{headline}\n{causes}".strip()

    noted = {finding.cause for finding in findings}
    every_file_was_read = bool(datasets.eval) or not data.eval_instruct_data
    for ours, theirs in data.column_names.items():
        if theirs and every_file_was_read and mapping_note(ours, theirs) not in noted:
            names = [name for account in datasets.accounts for name in account.source.cached.survey.columns]
            problem = f"`data.columns` has `{ours}: {theirs}`, which no row uses."
            return f"{problem}{did_you_mean(theirs, names)} Fix the name, or remove it."
    system = "" if "system" in data.inherited else data.system
    template = "" if "prompt_template" in data.inherited else data.prompt_template
    if system and every_file_was_read and "gets `data.system`" not in noted:
        return "No row uses `data.system`, which is for conversations without a system prompt. Remove it."
    if template and every_file_was_read and GETS_TEMPLATE not in noted:
        return "No row uses `data.prompt_template`, which is for rows with its columns. Remove it."
    return ""


def _why_too_few_rows(account: Account) -> str:
    name = account.source.name
    kept = len(account.source.rows)
    lost = sum(finding.count for finding in account.findings if finding.kind in ("bad", "dropped"))
    if not kept:
        return f"{name} has no usable rows."
    if lost > max(kept, FEW_ROWS):
        return f"Most of {name} would be dropped: {lost:,} of {lost + kept:,} rows."
    return ""
