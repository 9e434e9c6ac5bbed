"""The two uses of a token table: looking tokens up, and scoring them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PatchedTable(NamedTuple):
    """Stands for `frozen` with its rows `ids` replaced by `rows`. That matrix is too large to build."""

    frozen: Tensor  # (vocabulary, dim)
    ids: Tensor  # (trained,), all different
    rows: Tensor  # (trained, dim)


Table = Tensor | PatchedTable


def look_up(tokens: Tensor, table: Table) -> Tensor:
    if isinstance(table, Tensor):
        return F.embedding(tokens, table)
    # No shape depends on which tokens are there, so the host never waits to learn one.
    matches = tokens[:, None] == table.ids  # (tokens, trained)
    trained = matches.to(table.rows.dtype) @ table.rows
    return torch.where(matches.any(-1, keepdim=True), trained, F.embedding(tokens, table.frozen))


def logits_of(hidden: Tensor, table: Table, softcap: float | None = None) -> Tensor:
    """With a `softcap`, they are squashed smoothly to lie within it, in fp32."""
    if isinstance(table, Tensor):
        logits = F.linear(hidden, table)
    else:
        logits = F.linear(hidden, table.frozen).index_copy_(1, table.ids, F.linear(hidden, table.rows))
    return softcap * (logits.float() / softcap).tanh() if softcap else logits
