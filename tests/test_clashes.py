"""A user's own model.py, model/ or train.py, beside ours. test_commands.py has a whole run."""

import os
import subprocess
import sys

import pytest

from tests.test_utils import REPO

# As pip's editable install does, it offers our names only after all of sys.path has been searched.
EDITABLE = f"""
import sys
from importlib.machinery import PathFinder
class Finder:
    def find_spec(name, path=None, target=None):
        if name in ("finetune", "model", "train"):
            return PathFinder.find_spec(name, [{str(REPO)!r}])
sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, Finder)
"""
WHEEL = f"import sys; sys.path.append({str(REPO)!r})"
OURS = "from finetune.model.args import ModelArgs"
THEIRS = "OWNER = 'user'"
installs = pytest.mark.parametrize("install", [EDITABLE, WHEEL], ids=["editable", "wheel"])


def run(folder, files, *lines):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [sys.executable, "-c", "\n".join(lines)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@installs
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("files", "module"),
    [
        (["model.py"], "model"),
        (["model/__init__.py", "model/args.py"], "model.args"),  # we have that file too
        (["model/args.py"], "model.args"),
    ],
)
def test_both_import_in_either_order(tmp_path, install, is_first, files, module):
    theirs = f"from {module} import OWNER"
    imports = [theirs, OURS] if is_first else [OURS, theirs]
    done = run(tmp_path, dict.fromkeys(files, THEIRS), install, *imports)
    assert done.returncode == 0, done.stderr


def test_a_file_that_is_written_later_gets_the_name(tmp_path):
    write = f"open('model.py', 'w').write({THEIRS!r}); import importlib; importlib.invalidate_caches()"
    done = run(tmp_path, {}, WHEEL, OURS, write, "from model import OWNER")
    assert done.returncode == 0, done.stderr
