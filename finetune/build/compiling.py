"""`torch.compile`, set up so that one compile serves every length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils._pytree import tree_leaves

Forward = Callable[..., Any]


class _KeepInputs(CustomGraphPass):
    """Works round torch 2.11: with dropout it marks an input (the token count) to recompute, then fails."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="placeholder"):
            node.meta.pop("recompute", None)

    def uuid(self) -> str:
        return "keep-inputs-1"  # part of the key of the compiler's cache


# Made once, as blocks share a graph only if their options are equal.
ANY_LENGTH_OPTIONS: dict[str, Any] = {
    "joint_custom_post_pass": _KeepInputs(),
    # This fusion of a norm's gradients starts at some length, so shorter inputs would compile again.
    "triton.mix_order_reduction": False,
}


def compiled_for_each_size(function: Forward) -> Forward:
    _allow_recompiles()
    return torch.compile(function, dynamic=False)


def compiled_for_any_length(function: Forward) -> Forward:
    """Compiles with only each tensor's first axis, its tokens, dynamic. Fixed other sizes are faster."""
    _allow_recompiles()
    compiled = torch.compile(function, dynamic=False, options=ANY_LENGTH_OPTIONS)

    def call(*args: Any) -> Any:
        for leaf in tree_leaves(args):
            if isinstance(leaf, Tensor):
                torch._dynamo.maybe_mark_dynamic(leaf, 0)
        return compiled(*args)

    return call


def _allow_recompiles() -> None:
    """Raises Dynamo's limit, which all blocks' variants share: first or last, train or eval, each size."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 512
