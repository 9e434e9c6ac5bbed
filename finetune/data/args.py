"""Where users import the `data` settings from. They are defined beside the other settings."""

from finetune.args import DataArgs, InstructArgs

__all__ = ["DataArgs", "InstructArgs"]
