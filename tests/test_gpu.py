"""The kernels that only a GPU runs, against the plain path. Run these first on new hardware."""

import numpy as np
import pytest
import torch

from finetune.args import LoraArgs
from finetune.memory import MemoryModel
from finetune.speedups import Keep, MemoryPlan
from finetune.wrapped_model import load_model
from model.attention import lay_out
from tests.test_attention import random_forest
from tests.test_quantised import relative_error
from tests.test_speedups import loss_and_gradients
from tests.test_utils import read_metrics, run_training, tiny_args, write_chats, write_native_model

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs an Ampere GPU"
)
SHAPE = {"dim": 256, "n_layers": 3, "head_dim": 64, "hidden_dim": 896, "sliding_window": [None, 100]}
EXPERTS = {"moe": {"num_experts": 8, "num_experts_per_tok": 8}}  # all chosen, so rounding cannot reroute
MIXED = MemoryPlan((Keep.INPUT_ON_HOST, Keep.ATTENTION, Keep.PRODUCTS))


@pytest.mark.parametrize(
    ("extra", "plan", "base_dtype", "tolerance"),
    [
        ({}, False, "", 0.05),
        ({}, MIXED, "", 0.05),
        ({}, MemoryPlan((Keep.INPUT_ON_HOST,) * 3, tile=200), "", 0.05),
        (EXPERTS, MIXED, "", 0.05),
        ({}, MIXED, "float8", 0.3),
        ({}, MIXED, "nf4", 0.05),
    ],
)
def test_tuned_gradients_match_plain_fp32(tmp_path, extra, plan, base_dtype, tolerance):
    folder, device = write_native_model(tmp_path, **SHAPE, **extra), torch.device("cuda")
    positions = random_forest(np.random.default_rng(0), 512, 200)
    tokens = torch.randint(320, (512,), generator=torch.Generator().manual_seed(0))
    results = []
    for dtype, tuned in ((torch.bfloat16, True), (torch.float32, False)):
        model = load_model(
            folder, LoraArgs(), plan if tuned else False, dtype, base_dtype=base_dtype, compile=tuned
        )
        layout = lay_out(positions, model.args.windows, device, dtype, flex=tuned)
        results.append(
            torch.cat([x.flatten() for x in loss_and_gradients(model, tokens, None, layout=layout)[1:]])
        )
    assert relative_error(*results) < tolerance


def test_an_idle_expert_gets_a_zero_gradient(tmp_path):
    folder = write_native_model(tmp_path, moe={"num_experts": 64, "num_experts_per_tok": 1})
    model = load_model(folder, LoraArgs(enable=False), False, torch.bfloat16)
    model(torch.arange(8, device="cuda")).float().square().mean().backward()
    busy = model.layers[0].feed_forward.experts.w1.weight.grad.flatten(1).any(1)
    assert 1 <= busy.sum() <= 8


def test_the_loop_neither_waits_nor_recompiles_and_fits_its_estimate(tmp_path, monkeypatch):
    model = write_native_model(
        tmp_path / "model", dim=1024, hidden_dim=3584, n_heads=8, head_dim=128, n_layers=8
    )
    data = write_chats(tmp_path / "chats.jsonl", [(str(i), "x" * (300 + 7 * i)) for i in range(100)])
    settings = {"data.instruct_data": data, "no_eval": True, "param_dtype": "auto", "compile": "auto"}
    args = tiny_args(
        tmp_path / "run", settings, model_id_or_path=model, seq_len=8192, num_microbatches=2, max_steps=6
    )
    estimates, plain_peak = [], MemoryModel.peak
    monkeypatch.setattr(MemoryModel, "peak", lambda *a: estimates.append(plain_peak(*a)) or estimates[-1])

    def strict_from_step_three(optim, step, total_steps):
        torch.cuda.set_sync_debug_mode("error" if 2 <= step < total_steps else "default")
        torch.compiler.set_stance("fail_on_recompile" if 2 <= step < total_steps else "default")
        return 1e-3

    monkeypatch.setattr("train.learning_rate", strict_from_step_three)
    torch.cuda.reset_peak_memory_stats()
    try:
        run = run_training(args)
    finally:
        strict_from_step_three(None, 0, 0)
    assert read_metrics(run, "loss")[-1] < read_metrics(run, "loss")[0]
    assert estimates[-1] == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.1)
