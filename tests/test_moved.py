"""Every module of the first release still imports, and has each public name that was not deleted."""

import pickle
import subprocess
import sys
from importlib import import_module

import pytest

from finetune.args import DataArgs
from model.moved import MOVED
from tests.test_utils import REPO

RELEASED = [line.split() for line in (REPO / "tests/released/names.txt").read_text().splitlines()]


def test_every_old_path_and_name_is_found():
    for path, *names in RELEASED:
        module = import_module(path)
        assert [name for name in names if not hasattr(module, name)] == [], path
    assert MOVED.keys() <= {path for path, *_ in RELEASED}


def test_an_old_name_is_the_very_same_object():
    from finetune.checkpointing.record import Record
    from finetune.language import LanguageTask

    assert Record is import_module("finetune.run.record").Record
    assert LanguageTask is import_module("finetune.language.task").LanguageTask
    assert pickle.loads(b"cfinetune.data.args\nDataArgs\n.") is DataArgs
    with pytest.raises(ImportError):
        from finetune.run_dir import no_such_name  # noqa: F401


def test_an_old_path_can_be_the_first_import():
    subprocess.run([sys.executable, "-c", "from model.hf_format import hf_name"], cwd=REPO, check=True)
