"""The command around cross-validation. tests/run/test_pick.py trains real folds."""

import signal

import pytest

from finetune.commands.cv import command
from finetune.run.signals import Stopped
from tests.test_utils import TINY_CONFIG


def test_a_signal_ends_the_folds_with_its_exit_status(tmp_path):
    closed = []

    def train(args, exit_stack):
        exit_stack.callback(closed.append, args.eval_fold)
        if args.eval_fold == 2:
            raise Stopped(signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        command(train)(TINY_CONFIG, run_dir=str(tmp_path))
    assert stop.value.code == 143 and closed == [1, 2]
