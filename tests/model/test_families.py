"""Every family is compared with transformers."""

from finetune.model.families.known import FAMILIES
from finetune.model.formats.reader import read_args
from tests import tiny_models


def test_every_family_has_a_tiny_model():
    compared = {read_args(tiny_models.family_folder(name)).family for name in tiny_models.FAMILIES}
    assert set(FAMILIES) - compared == {"gemma4_unified_text"}  # which test_gemma.py compares
