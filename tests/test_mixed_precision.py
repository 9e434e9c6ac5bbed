"""The fp32 swap, on plain and sharded parameters."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from finetune.args import LoraArgs
from finetune.loss import compute_loss_with_mask
from finetune.mixed_precision import (
    downcast_mixed_precision,
    prepare_mixed_precision,
    set_gradients_aside,
    upcast_mixed_precision,
)
from finetune.ranks.group import get_device
from finetune.wrapped_model import load_model
from tests.test_utils import (
    MODEL_PATH,
    assert_same_run,
    get_dataloader,
    read_metrics,
    run_training,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    train_on_ranks,
    write_chats,
    write_native_model,
)

BF16, FP32 = torch.bfloat16, torch.float32


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _swap_beside_a_separate_copy(rank, world_size, filename, _):
    setup_mp_test_dist(rank, world_size, filename)
    for lora in (True, False):
        model = load_model(MODEL_PATH, LoraArgs(enable=lora), checkpoint=True, param_dtype=BF16)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        prepare_mixed_precision(model.parameters(), param_dtype=BF16, optim_dtype=FP32)
        params = [param for param in model.parameters() if param.requires_grad]
        assert [hasattr(p, "_mp_param") for p in model.parameters()] == [
            p.requires_grad for p in model.parameters()
        ]
        copies = [local(param).float() for param in params]
        copy_optimizer = torch.optim.AdamW(copies, lr=1e-2)

        batch, losses = next(get_dataloader(seq_len=100)), []
        x, y, mask = (torch.from_numpy(array).to(get_device()) for array in (batch.x, batch.y, batch.y_mask))
        for _ in range(3):
            optimizer.zero_grad()
            loss = compute_loss_with_mask(model(input_ids=x, seqlens=batch.sizes), y, mask)
            loss.backward()
            losses.append(loss.item())
            for copy, param in zip(copies, params, strict=True):
                copy.grad = local(param.grad).float()
            copy_optimizer.step()

            upcast_mixed_precision(model.parameters(), optim_dtype=FP32)
            assert {(p.dtype, p.grad.dtype, p._temp.dtype) for p in params} == {(FP32, FP32, BF16)}
            optimizer.step()
            downcast_mixed_precision(model.parameters(), param_dtype=BF16)

            assert {p.dtype for p in model.parameters()} == {p.grad.dtype for p in params} == {BF16}
            for copy, param in zip(copies, params, strict=True):
                torch.testing.assert_close(local(param._mp_param), copy, atol=1e-7, rtol=1e-6)
                assert torch.equal(local(param), local(param._mp_param).to(BF16))
        assert losses[2] < losses[1] < losses[0]  # the forward pass sees the new weights

        # The sum of micro-batches is no larger than a rank's own part, and is gone after the swap.
        terms = [local(param.grad).float() for param in params]
        set_gradients_aside(params)
        assert all(param.grad is None for param in params)
        upcast_mixed_precision(params, FP32)
        torch.testing.assert_close([local(param.grad) for param in params], terms, rtol=0, atol=0)
        assert all(param._grad_sum is None for param in params)


def test_the_swap_is_adamw_on_an_fp32_copy():
    spawn_for_all_world_sizes(_swap_beside_a_separate_copy, world_sizes=[1, 2], deterministic=True)


@pytest.mark.parametrize(
    "settings",
    [{"optim.name": "schedule_free"}, {"param_dtype": "float16", "lora.train_tokens": [2, 5]}],
)
def test_joined_adapters_train_and_resume_as_separate_ones_do(tmp_path, monkeypatch, settings):
    def train(name, steps, is_joined):
        monkeypatch.setattr("finetune.optimizer.can_join", lambda params: is_joined)
        return run_training(tiny_args(tmp_path / name, settings, max_steps=steps, num_microbatches=2))

    settings = settings | {
        "optim.schedule": "constant",
        "optim.pct_start": 0,
        "optim.eps": 1e-4,
        "eval_freq": 1,
    }
    for steps, is_joined in enumerate([True, False, True, True], start=1):
        mixed = train("mixed", steps, is_joined)
    assert_same_run(mixed, train("separate", 4, is_joined=False), tolerance=1e-3)


def test_many_micro_batches_add_up_in_fp32(tmp_path):
    """Like rows, so the mean gradient is that of one. A sum in bf16 is off by a percent."""
    common = {
        "model_id_or_path": write_native_model(tmp_path / "model", n_layers=1),
        "data.instruct_data": write_chats(tmp_path / "like.jsonl", [("a", "bcd")] * 100),
        "data.share_prefixes": False,
        "param_dtype": "bfloat16",
        **{"seq_len": 16, "max_steps": 1, "no_eval": True, "no_ckpt": True},
    }

    def args(name, lora, packs, layout=None):
        settings = common | {"lora.enable": lora, "packs_per_step": packs} | (layout or {})
        return tiny_args(tmp_path / f"{name}-{lora}-{packs}", settings)

    def norm(args):
        return read_metrics(args.run_dir, "grad_norm")[0]

    layouts = {"alone": None, "shards": {}, "tensor": {"parallel.tp_degree": 2}}
    kinds = [(name, lora) for name in layouts for lora in (True, False)]
    # Powers of two, so that each micro-batch rounds alike and only the sum can differ.
    pairs = {kind: [args(*kind, packs, layouts[kind[0]]) for packs in (2, 64)] for kind in kinds}
    for (name, _), pair in pairs.items():
        if name == "alone":
            list(map(run_training, pair))
    train_on_ranks(2, [run for (name, _), pair in pairs.items() if name != "alone" for run in pair])
    for kind, (few, many) in pairs.items():
        assert norm(many) == pytest.approx(norm(few), rel=1e-5), kind


def test_updates_too_small_for_bf16_add_up():
    weight = torch.nn.Parameter(torch.ones(1, dtype=BF16))
    optimizer = torch.optim.AdamW([weight], lr=1e-6, weight_decay=0)
    prepare_mixed_precision([weight], BF16, FP32)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        upcast_mixed_precision([weight], FP32)
        optimizer.step()
        downcast_mixed_precision([weight], BF16)
    assert 1 - weight._mp_param.item() == pytest.approx(1e-4, rel=0.02)
