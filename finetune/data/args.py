"""Where users import the `data` settings from. They are defined beside the other settings."""

from finetune.data_args import DataArgs, InstructArgs

__all__ = ["DataArgs", "InstructArgs"]
