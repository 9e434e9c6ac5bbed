"""The written-out backward passes, against autograd through the ordinary blocks. Twins do the arithmetic."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from finetune.args import LoraArgs
from finetune.build.memory import Keep, MemoryPlan
from finetune.build.speedups import fuse
from finetune.wrapped_model import load_model
from tests.build.test_speedups import emulates_float8, loss_and_gradients
from tests.model.test_quantised import relative_error
from tests.test_utils import (
    assert_same_run,
    run_training,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    write_native_model,
)
from tests.tiny_models import TOKENS, family_folder

pytest.importorskip("triton")

CPU = torch.device("cpu")
KEEP_ALL = MemoryPlan((Keep.EVERYTHING,) * 3)


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)


def fused_model(folder, lora, plan, dtype=torch.float32, **options):
    model = load_model(folder, lora, False, dtype, **options)
    fuse(list(model.layers), plan, CPU)
    return model


@pytest.mark.parametrize(
    ("family", "rank", "plan"),
    [
        ("llama", 16, KEEP_ALL),  # biases
        ("qwen3", 5, MemoryPlan((Keep.INPUT_ON_HOST, Keep.INPUT, Keep.ATTENTION))),
        ("smollm3", 20, MemoryPlan((Keep.INPUT_ON_HOST, Keep.INPUT, Keep.INPUT), tile=32)),
    ],
)
@pytest.mark.parametrize("train_tokens", [[], [5]])  # with them, the first block's input has a gradient
def test_fused_blocks_give_autograds_gradients(family, rank, plan, train_tokens):
    folder, lora = family_folder(family), LoraArgs(rank=rank, scaling=0.7, train_tokens=train_tokens)
    wanted = loss_and_gradients(load_model(folder, lora, False, torch.float32))
    torch.testing.assert_close(loss_and_gradients(fused_model(folder, lora, plan)), wanted)


@pytest.mark.parametrize("base_dtype", ["nf4", "bfloat16", pytest.param("float8", marks=emulates_float8)])
def test_fused_blocks_take_quantised_weights(tmp_path, monkeypatch, base_dtype):
    folder = write_native_model(tmp_path, n_layers=3, hidden_dim=64)
    wanted = loss_and_gradients(load_model(folder, LoraArgs(), False, torch.float32, base_dtype=base_dtype))
    monkeypatch.setattr("finetune.model.quantised.has_float8_kernel", lambda *args: True)
    got = loss_and_gradients(fused_model(folder, LoraArgs(), KEEP_ALL, base_dtype=base_dtype))
    error = relative_error(*(torch.cat([x.flatten() for x in each[1:]]) for each in (got, wanted)))
    assert 0.01 < error < 0.15 if base_dtype == "float8" else error < 1e-5  # FP8 rounds the activations too


def test_recomputing_stops_before_the_last_product():
    def flops(keep):
        model = fused_model(family_folder("mistral"), LoraArgs(), MemoryPlan((keep,) * 3))
        with FlopCounterMode(display=False) as counter:
            model(TOKENS).sum().backward()
        return counter.get_total_flops()

    # w1 and w3 again in each of three blocks, with their B and w2's A. The counter misses in-place products.
    weights = 2 * 32 * 48 + 3 * 16 * 48
    assert flops(Keep.ATTENTION) - flops(Keep.EVERYTHING) == 3 * 2 * len(TOKENS) * weights


def _train_fused(rank, world_size, filename, _, args):
    setup_mp_test_dist(rank, world_size, filename)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **options: function)
        patch.setattr("finetune.build.speedups.speed_up", lambda *given, **options: fuse(*given[:3]))
        run_training(args)


@pytest.mark.slow
def test_fused_blocks_shard(tmp_path):
    """Their backward passes read frozen weights that FSDP has freed and gathered again."""
    settings = {"packs_per_step": 4, "checkpoint": True, "optim.eps": 1e-4}
    spawn_for_all_world_sizes(_train_fused, [2], [tiny_args(tmp_path / "fused", settings)])
    assert_same_run(tmp_path / "fused", run_training(tiny_args(tmp_path / "plain", settings)))
