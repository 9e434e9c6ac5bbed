"""Phi's rotary settings as they are published, and the length at which LongRoPE would switch."""

import pytest
import torch

from finetune.errors import UserError
from tests.inference.test_generate import finetune
from tests.model.test_model import assert_logits_match, edited_copy, our_logits
from tests.test_utils import EVAL_DATA_PATH, run_training, tiny_args
from tests.tiny_models import FAMILIES, family_folder

ROPE = FAMILIES["phi3"]["rope_parameters"]
FACTORS = {key: ROPE[key] for key in ("short_factor", "long_factor")}
LENGTH = "original_max_position_embeddings"


def phi(tmp_path, **fields):
    return edited_copy(family_folder("phi3"), tmp_path / "model", drop=["rope_parameters"], **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 250000, "rope_scaling": None, "partial_rotary_factor": 1.0},  # Phi-4
        {"rope_scaling": FACTORS | {"type": "longrope"}, "partial_rotary_factor": 0.75, LENGTH: 80},  # mini
        {"rope_scaling": ROPE | {"short_factor": ROPE["long_factor"], "factor": 3.0}, LENGTH: 20},
    ],
)
def test_published_spellings(tmp_path, fields):
    assert_logits_match(phi(tmp_path, **fields))


def test_nothing_runs_beyond_the_switch(tmp_path):
    folder = phi(tmp_path, rope_scaling=ROPE, **{LENGTH: 20})
    refusal = "beyond 20 this model switches LongRoPE factors"
    with pytest.raises(UserError, match=f"{refusal}.*Lower `seq_len`"):
        run_training(tiny_args(tmp_path / "run", model_id_or_path=folder))
    with pytest.raises(UserError, match=f"{refusal}.*Lower --seq_len"):
        finetune("eval", folder, "--data", EVAL_DATA_PATH)
    with pytest.raises(UserError, match=f"{refusal}.*--max_tokens"):
        finetune("generate", folder, "--prompt", "Hi", "--max_tokens", 20)
    with pytest.raises(ValueError, match=refusal):
        our_logits(folder, torch.arange(21))
    assert our_logits(folder, torch.arange(40), [20, 20]).isfinite().all()
