"""One forward pass that a runner is asked for."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from model.attention import Layout
from model.table import Table


class Job(NamedTuple):
    """The arguments of `Transformer.forward`. What `head` gives is sent to every stage, so is small."""

    tokens: Tensor
    layout: Layout
    rows: Tensor
    head: Callable[[Tensor, Table], Tensor]
