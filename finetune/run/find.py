"""Moved to resume.py."""

from finetune.run.resume import find_other

__all__ = ["find_other"]
