"""Context parallelism for diffusers' transformers.

Each rank holds a stretch of the tokens, and trades them for heads around attention. The output is
gathered, and a rank's backward pass covers its own stretch.
"""

from typing import Any

from diffusers.hooks.context_parallel import apply_context_parallel
from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig

from finetune.ranks.group import get_device, get_rank, get_world_size


def split_context(model: Any, mesh: Any) -> None:
    """What `enable_parallelism` does, but on our mesh, and without needing a GPU."""
    context = ContextParallelConfig(ulysses_degree=mesh.size())
    config = ParallelConfig(context_parallel_config=context)
    mesh = mesh._unflatten(0, (1, mesh.size()), ("ring", "ulysses"))
    config.setup(get_rank(), get_world_size(), get_device(), mesh=mesh)
    for processor in model.attn_processors.values():
        processor._parallel_config = config
    # Wan's plan also splits a timestep for each token, and would warn of ours, which is one for each sample.
    plan = {name: how for name, how in model._cp_plan.items() if name or "timestep" not in how}
    apply_context_parallel(model, context, plan)
