"""An export says when rounding eats the training, and the `--dtype` that it names keeps it."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from finetune.export.rounding import Survival
from tests.inference.test_generate import finetune
from tests.test_utils import last_checkpoint, run_training, tiny_args
from tests.tiny_models import family_folder


def test_the_share_is_the_length_that_is_left():
    base = torch.ones(300_000, dtype=torch.bfloat16)  # the next number is 2**-7 away
    tuned = base.float() + 2**-9
    tuned[:10_000] = 1 + 2**-7
    survival = Survival()
    survival.add(base, tuned)
    left = (tuned[:10_000] - 1).norm() / (tuned - 1).norm()
    assert survival.share(torch.bfloat16) == pytest.approx(float(left), rel=1e-3)
    assert survival.share(torch.float16) == pytest.approx(1)


def weights_of(folder):
    return torch.cat(
        [tensor.flatten().float() for tensor in load_file(folder / "model.safetensors").values()]
    )


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"ckpt_only_lora": False, "param_dtype": "bfloat16"},
        {"lora.enable": False, "param_dtype": "bfloat16"},
    ],
)
def test_a_low_rate_is_warned_of_and_mended(tmp_path, caplog, kind):
    base = tmp_path / "base"
    finetune("export", family_folder("smollm2"), base, "--dtype", "bfloat16")
    settings = kind | {"optim.lr": 1e-5, "max_steps": 2, "no_eval": True}
    run = run_training(tiny_args(tmp_path / "run", settings, model_id_or_path=base))

    finetune("export", run, tmp_path / "rounded")
    said = re.search(r"bfloat16 keeps only about (\d+)% .* --dtype float32, which keeps 100%", caplog.text)
    caplog.clear()
    finetune("export", run, tmp_path / "exact", "--dtype", "float32")
    assert "Rounding" not in caplog.text
    start, rounded, exact = (weights_of(tmp_path / name) for name in ("base", "rounded", "exact"))
    assert exact.bfloat16().equal(rounded.bfloat16())
    assert int(said[1]) / 100 == pytest.approx(
        float((rounded - start).norm() / (exact - start).norm()), abs=0.05
    )

    if "lora.enable" in kind:  # with neither its base nor its masters, it is exported as it is stored
        shutil.rmtree(base)
        next(last_checkpoint(run).glob("state/*.distcp")).unlink()
        finetune("export", run, tmp_path / "alone", "--dtype", "float32")
        assert "not measured" in caplog.text and weights_of(tmp_path / "alone").equal(rounded)
