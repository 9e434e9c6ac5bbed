"""Every tensor is on the model's device, which a run on the CPU alone would never show."""

import pytest
import torch

from finetune.commands.cli import run_command
from finetune.commands.eval import eval as eval_command
from finetune.commands.generate import generate
from tests.fallback.models import fallback_folder
from tests.other_device import CARD, on_other_device
from tests.preference.common import pair_args
from tests.test_utils import run_training, tiny_args
from tests.tiny_models import family_folder

SHORT = {"max_steps": 1, "optim.schedule": "constant", "optim.pct_start": 0, "no_eval": True}


def test_what_a_gpu_refuses_is_noted():
    with on_other_device() as faults:
        on_card, on_host = torch.ones(2).to(CARD), torch.ones(2)
        (on_card * torch.tensor(2.0) + on_host.to(on_card.device)).cpu().numpy()
        assert not faults
        (on_card + on_host).numpy()
        torch.multinomial(on_card, 1, generator=torch.Generator())
    assert len(faults) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder_of", "family", "settings"),
    [
        (family_folder, "qwen3_5_moe_text", {"lora.train_tokens": [2, 5]}),
        (family_folder, "gemma4", {"base_dtype": "float8", "checkpoint": "offload"}),
        (family_folder, "gpt_oss", {"lora.enable": False, "param_dtype": "float16", "num_microbatches": 2}),
        (fallback_folder, "phi", {"optim.name": "schedule_free"}),
    ],
)
def test_training_resuming_scoring_and_sampling(tmp_path, folder_of, family, settings):
    settings = SHORT | settings | {"model_id_or_path": folder_of(family)}
    with on_other_device() as faults:
        run_training(tiny_args(tmp_path, settings))
        run = str(run_training(tiny_args(tmp_path, settings, max_steps=2)))
        run_command(eval_command, "eval", [run, "--generate", "--max_tokens", "2"])
        run_command(generate, "generate", [run, "--prompt", "Hi", "--max_tokens", "2", "--temperature", "1"])
    assert not faults


def test_pairs(tmp_path):
    with on_other_device() as faults:
        run = run_training(pair_args(tmp_path, max_steps=1))
        run_command(eval_command, "eval", [str(run)])
    assert not faults
