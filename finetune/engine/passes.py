"""TEMPORARY: an old name."""

from finetune.engine.own import OwnEngine

Passes = OwnEngine
