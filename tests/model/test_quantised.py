"""Quantised layers, against plain layers that hold the same rounded weights."""

import pytest
import torch
from safetensors.torch import load_file

from finetune.args import LoraArgs
from finetune.errors import UserError
from finetune.model.quantised import Float8Product, QuantisedLinear, dequantise, to_float8
from finetune.wrapped_model import load_model
from tests.build.test_speedups import emulates_float8, loss_and_gradients
from tests.test_utils import (
    assert_same_run,
    last_checkpoint,
    run_training,
    saved_weights,
    tiny_args,
    train_on_ranks,
    write_native_model,
)
from tests.tiny_models import write_model

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "attention_bias": True}


def relative_error(got, wanted):
    return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()


@pytest.mark.parametrize(
    ("kind", "bits", "error"), [("float8", 8.5, 0.03), ("nf4", 4.5, 0.083), ("bfloat16", 16.5, 0.003)]
)
def test_gradients_are_those_of_the_rounded_weights(tmp_path, kind, bits, error):
    folder = write_model(tmp_path, "qwen3_moe", **SHAPE)
    quantised = load_model(folder, LoraArgs(rank=4), True, torch.float32, base_dtype=kind)
    plain = load_model(folder, LoraArgs(rank=4), False, torch.float32)
    layers = {name: layer for name, layer in quantised.named_modules() if isinstance(layer, QuantisedLinear)}
    assert len(layers) == 3 * 7
    for name, layer in layers.items():
        weight, rounded = (
            plain.get_submodule(name).weight,
            dequantise(layer.weight, layer.scales, torch.float32),
        )
        assert 0 < relative_error(rounded, weight) < error
        allowed = max(bits, 8.5) if ".wk." in name or ".wv." in name else bits
        assert 8 * (layer.weight.nbytes + layer.scales.nbytes) <= allowed * weight.numel()
        weight.copy_(rounded)
    torch.testing.assert_close(loss_and_gradients(quantised), loss_and_gradients(plain))


@emulates_float8
def test_float8_products_in_both_passes():
    """Rows of very different sizes, so that a scale on the wrong axis would show."""
    torch.manual_seed(0)
    weight, x, upstream = (
        torch.randn(rows, columns) * 4 ** torch.randn(rows, 1)
        for rows, columns in ((48, 32), (20, 32), (20, 48))
    )
    upstream[3] = 0  # an untrained token
    output = Float8Product.apply(x.requires_grad_(), *to_float8(weight))
    (grad,) = torch.autograd.grad(output, x, upstream)
    assert 0.01 < relative_error(output, x @ weight.T) < 0.06
    assert 0.01 < relative_error(grad, upstream @ weight) < 0.06 and not grad[3].any()


@pytest.mark.slow
def test_quantised_runs_shard_and_merge_into_the_original_weights(tmp_path):
    model = write_native_model(tmp_path / "model", dim=64, hidden_dim=128)
    settings = {"model_id_or_path": model, "packs_per_step": 2, "checkpoint": True, "ckpt_only_lora": False}
    kinds = ("float8", "nf4")
    train_on_ranks(2, [tiny_args(tmp_path / f"{kind}-2", settings, base_dtype=kind) for kind in kinds])
    original = load_file(model / "consolidated.safetensors")["layers.1.feed_forward.w2.weight"]
    for kind in kinds:
        run = run_training(tiny_args(tmp_path / kind, settings, base_dtype=kind))
        assert_same_run(tmp_path / f"{kind}-2", run)
        adapter = load_file(last_checkpoint(run) / "peft/adapter_model.safetensors")
        a, b = (adapter[f"base_model.model.model.layers.1.mlp.down_proj.lora_{part}.weight"] for part in "AB")
        torch.testing.assert_close(
            saved_weights(run)["layers.1.feed_forward.w2.weight"], original + 2 * b @ a
        )


def test_what_cannot_be_quantised_is_refused(tmp_path):
    with pytest.raises(UserError, match="divisible by 32"):
        run_training(tiny_args(tmp_path, base_dtype="nf4"))
    with pytest.raises(UserError, match="needs LoRA"):
        tiny_args(tmp_path, {"lora.enable": False}, base_dtype="float8")
