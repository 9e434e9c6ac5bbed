"""Moved to ranks/mesh.py."""

from finetune.ranks.mesh import fill, gather, local_part

__all__ = ["fill", "gather", "local_part"]
