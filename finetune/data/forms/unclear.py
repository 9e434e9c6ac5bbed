"""A refusal that `data.columns` might mend."""

from collections.abc import Iterable

from finetune.data.types import RowError

Columns = dict[str, str]


class Unclear(RowError):
    """advice.py tries `settings` on the row. `offer` and the first that reads it then replace `mend`."""

    def __init__(
        self, problem: str, mend: str, offer: str, settings: Iterable[Columns], detail: str = ""
    ) -> None:
        super().__init__(f"{problem} {mend}".strip(), detail)
        self.problem = problem
        self.offer = offer
        self.settings = settings
