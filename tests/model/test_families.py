"""The list of families and their files agree, and a model loads no other family's."""

import subprocess
import sys

from model.families.known import FAMILIES
from model.formats.reader import read_args
from tests import tiny_models
from tests.test_utils import REPO


def test_every_family_is_listed_and_has_a_tiny_model():
    files = {path.stem for path in (REPO / "model/families").glob("*.py")}
    assert files - {"__init__", "family", "known"} == set(FAMILIES)
    compared = {read_args(tiny_models.family_folder(name)).family for name in tiny_models.FAMILIES}
    assert set(FAMILIES) - compared == {"gemma4_unified_text"}  # which test_gemma.py compares


def test_only_the_models_own_family_is_imported():
    code = f"""
import sys
from pathlib import Path
from model.formats.reader import WeightReader
WeightReader(Path(sys.argv[1]))
assert [name for name in {FAMILIES} if "model.families." + name in sys.modules] == ["llama"]
"""
    subprocess.run([sys.executable, "-c", code, tiny_models.family_folder("llama")], cwd=REPO, check=True)
