"""A command that cannot finish its output says why, and leaves nothing in the way of its retry."""

import errno
import os
import resource
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from finetune.commands.cli import run_command
from finetune.errors import UserError
from finetune.run.folder import RunDir
from tests.inference.test_generate import finetune, trained
from tests.run.test_resume import steps_saved, stop_at
from tests.test_utils import TINY_CONFIG, run_training, tiny_args

NO_SPACE = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def room_for(size):
    """Writes fail past this many bytes of a file, as on a full disk. Use `capsys`, which keeps no file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "room"),
    [
        ("export RUN OUT", 0),  # in the tokenizer
        ("export RUN OUT", 50_000),  # in the weights
        ("export RUN OUT --format peft", 100),
        ("eval RUN --out OUT", 10),
        ("generate RUN --prompt Hi --max_tokens 1 --out OUT", 0),
        ("report RUN --out OUT", 0),
        ("check CONFIG --dump OUT --run_dir NEW", 15),
    ],
)
def test_the_same_command_works_once_there_is_room(tmp_path, capsys, command, room):
    places = {
        "RUN": trained("lora"),
        "CONFIG": TINY_CONFIG,
        "NEW": tmp_path / "new",
        "OUT": tmp_path / "clean",
    }
    finetune(*(places.get(word, word) for word in command.split()))  # which also fills the token cache

    places["OUT"] = tmp_path / "out"
    words = [places.get(word, word) for word in command.split()]
    with room_for(room), pytest.raises(UserError, match=f"Cannot .*{tmp_path}/out.*File too large"):
        finetune(*words)
    assert os.listdir(tmp_path) == ["clean"]
    finetune(*words)
    assert sorted(os.listdir(tmp_path)) == ["clean", "out"]


def test_a_report_is_replaced_only_by_a_whole_one_and_through_its_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "page")
    finetune("report", trained("lora"), "--out", tmp_path / "link")
    whole = (tmp_path / "page").read_bytes()
    with room_for(1000), pytest.raises(UserError):
        finetune("report", trained("lora"), "--out", tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "page").read_bytes() == whole


def test_a_dump_can_go_to_a_pipe(tmp_path):
    reader, writer = os.pipe()
    finetune("check", TINY_CONFIG, "--dump", f"/dev/fd/{writer}", "--run_dir", tmp_path)
    os.close(writer)
    with open(reader) as pipe:
        assert len(pipe.readlines()) == 48


def test_a_full_disk_anywhere_else_gives_no_traceback():
    def write():
        raise NO_SPACE

    with pytest.raises(SystemExit, match="No space left on device. Free some space"):
        run_command(write, "write", [])


def test_a_killed_save_that_filled_the_disk_does_not_block_the_restart(tmp_path):
    stop_at(1, tiny_args(tmp_path))
    leftover = tmp_path / "checkpoints/.checkpoint_000002.partial"
    leftover.mkdir()
    plain = RunDir.write_record

    def write_record(*given):
        if leftover.exists():
            raise NO_SPACE
        plain(*given)

    with patch.object(RunDir, "write_record", write_record):
        assert steps_saved(run_training(tiny_args(tmp_path))) == [1, 3]
