"""TEMPORARY: old names, until evaluate/ and api.py have moved."""

from typing import TYPE_CHECKING, Any

from finetune.inference.session import load_engine

if TYPE_CHECKING:
    Runner = Any
else:

    class Runner:
        def __new__(cls, *args, **kwargs):
            return load_engine(*args, **kwargs)
