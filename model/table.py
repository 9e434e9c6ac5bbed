"""The two uses of an embedding matrix: looking tokens up, and computing logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PatchedTable(NamedTuple):
    """Stands for `frozen` with its rows `ids` replaced by `rows`, without copying so large a matrix."""

    frozen: Tensor  # (vocabulary, dim)
    ids: Tensor  # (trained,): the distinct ids of the tokens whose rows are trained
    rows: Tensor  # (trained, dim)


Table = Tensor | PatchedTable


def look_up(tokens: Tensor, table: Table) -> Tensor:
    if isinstance(table, Tensor):
        return F.embedding(tokens, table)
    # No shape depends on the tokens' values, so the host never has to synchronise with the GPU.
    matches = tokens[:, None] == table.ids  # (tokens, trained)
    trained = matches.to(table.rows.dtype) @ table.rows
    return torch.where(matches.any(-1, keepdim=True), trained, F.embedding(tokens, table.frozen))


def logits_of(
    hidden: Tensor, table: Table, softcap: float | None = None, linear: Callable = F.linear
) -> Tensor:
    """`hidden @ table.T`. With a `softcap`, tanh squashes the logits to within that bound, in fp32."""
    if isinstance(table, Tensor):
        logits = linear(hidden, table)
    else:
        logits = linear(hidden, table.frozen).index_copy_(1, table.ids, F.linear(hidden, table.rows))
    return softcap * (logits.float() / softcap).tanh() if softcap else logits
