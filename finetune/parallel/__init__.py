"""How a model and its data are spread over ranks. Applied from outside: the model knows nothing of it."""

from finetune.parallel.mesh import Parallel
from finetune.parallel.shards import fill, gather, local_part

__all__ = ["Parallel", "fill", "gather", "local_part"]
