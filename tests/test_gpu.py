"""What only a GPU runs, against the plain path: `make test-gpu`."""

import gc
import json
import logging
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.args import LoraArgs, OptimArgs, TrainArgs
from finetune.build.memory import Keep, MemoryModel, MemoryPlan
from finetune.commands.cli import run_command
from finetune.commands.eval import eval as eval_command
from finetune.data.args import DataArgs
from finetune.engine.own import OwnEngine
from finetune.engine.sampler import Sampling, answer_all
from finetune.mixed_precision import downcast_mixed_precision, prepare_mixed_precision, upcast_mixed_precision
from finetune.model.attention import lay_out, one_document
from finetune.model.kernels.attention import has_cudnn_kernel, lay_out_compiled, long_document
from finetune.optimizer import Optimizer
from finetune.ranks import hardware
from finetune.ranks.hardware import peak_flops
from finetune.wrapped_model import load_model
from tests.build.test_speedups import loss_and_gradients
from tests.inference.test_sampler import PROMPTS, assert_trains_alike
from tests.language.test_path_check import halve_the_gradient_of_a
from tests.model.test_attention import dense_mask, random_forest, written_out
from tests.model.test_quantised import relative_error
from tests.preference.common import pair_args
from tests.test_utils import (
    read_metrics,
    run_training,
    saved_weights,
    tiny_args,
    write_chats,
    write_native_model,
)
from tests.tiny_models import family_folder

pytestmark = pytest.mark.gpu

GPU, BF16, FP32 = torch.device("cuda"), torch.bfloat16, torch.float32
SHAPE = {"dim": 256, "n_layers": 2, "head_dim": 64, "hidden_dim": 896, "sliding_window": [None, 100]}
EXPERTS = {"moe": {"num_experts": 8, "num_experts_per_tok": 8}}  # all chosen, so rounding cannot reroute
LEAN = MemoryPlan((Keep.INPUT_ON_HOST, Keep.ATTENTION))
TUNED = {"param_dtype": "auto", "compile": "auto"}


@pytest.mark.parametrize("name", ["norm", "low_rank", "gate", "float8"])
def test_each_kernel_matches_its_twin(name):
    from tests.model.kernel_checks import assert_near, results

    if name == "float8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 hardware")
    for dtype, size in ((BF16, (2500, 14336, 16)), (BF16, (70, 384, 64)), (torch.float16, (200, 1536, 32))):
        for got, wanted in results(name, GPU, dtype, *size):
            assert_near(got, wanted, 0.005)


@pytest.mark.parametrize("first_is_token_major", [False, True])
def test_no_earlier_attention_call_can_spoil_a_gradient(first_is_token_major):
    """cuDNN's backward plan is kept for a shape, with the strides of the first gradient that it saw."""
    tokens = 512 + 128 * first_is_token_major
    q, k, v = (
        torch.randn(1, tokens, heads, 128, device=GPU, dtype=BF16).transpose(1, 2).requires_grad_()
        for heads in (4, 2, 2)
    )
    upstream = torch.randn(q.shape, device=GPU, dtype=BF16)
    layouts = [upstream, upstream.transpose(1, 2).contiguous().transpose(1, 2)]
    mask = dense_mask(np.arange(tokens), None).to(GPU)
    wanted = torch.autograd.grad(
        written_out(q.float(), k.float(), v.float(), mask), (q, k, v), upstream.float()
    )

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):  # as other code in a notebook might, and leave switched on
        theirs = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        theirs.backward(layouts[first_is_token_major])
        for attend in [one_document, long_document] if has_cudnn_kernel(GPU, BF16, 128) else [one_document]:
            for layout in layouts:
                got = torch.autograd.grad(attend(q, k, v), (q, k, v), layout)
                assert max(map(relative_error, got, wanted)) < 0.01, attend


def test_a_window_on_the_plain_path_takes_no_square_of_memory():
    def peak(tokens):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        q, k, v = (torch.randn(1, n, tokens, 64, device=GPU, dtype=BF16).requires_grad_() for n in (4, 2, 2))
        (attend,) = lay_out(np.arange(tokens), (1000,), GPU, BF16).attend
        attend(q, k, v).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(32768) < 4.4 * peak(8192)


@pytest.mark.parametrize(
    ("extra", "lora", "plan", "base_dtype", "tokens"),
    [
        ({}, LoraArgs(), False, "", 512),
        ({}, LoraArgs(rank=8), LEAN, "", 512),
        ({}, LoraArgs(), MemoryPlan((Keep.INPUT_ON_HOST,) * 2, tile=200), "", 512),
        ({}, LoraArgs(), LEAN, "float8", 512),
        ({}, LoraArgs(), LEAN, "nf4", 512),
        ({}, LoraArgs(), LEAN, "", 8192),  # one long document
        ({"sliding_window": None}, LoraArgs(enable=False), MemoryPlan((Keep.ATTENTION,) * 2), "", 8192),
        (EXPERTS, LoraArgs(), MemoryPlan((Keep.PRODUCTS, Keep.INPUT_ON_HOST)), "", 512),
    ],
)
def test_the_compiled_path_is_as_near_to_fp32_as_the_plain_one(
    tmp_path, extra, lora, plan, base_dtype, tokens
):
    folder = write_native_model(tmp_path, std=0.04, **SHAPE | extra)
    positions = random_forest(np.random.default_rng(0), tokens, 200) if tokens < 8192 else np.arange(tokens)
    ids = torch.randint(320, (tokens,), generator=torch.Generator().manual_seed(0))

    def gradient(dtype, tuned):
        model = load_model(
            folder, lora, plan if tuned else False, dtype, base_dtype=base_dtype, compile=tuned
        )
        if tuned:
            cudnn = has_cudnn_kernel(GPU, dtype, model.args.head_dim)
            layout = lay_out_compiled(positions, model.args.windows, GPU, cudnn)
        else:
            layout = lay_out(positions, model.args.windows, GPU, dtype)
        return torch.cat([x.flatten() for x in loss_and_gradients(model, ids, None, layout=layout)[1:]])

    wanted = gradient(FP32, tuned=False)
    tuned, plain = (relative_error(gradient(BF16, tuned), wanted) for tuned in (True, False))
    print(f"From fp32: tuned {tuned:.4f}, plain {plain:.4f}")
    assert tuned < 1.25 * plain < 0.3


def test_an_idle_expert_gets_a_zero_gradient(tmp_path):
    folder = write_native_model(tmp_path, moe={"num_experts": 64, "num_experts_per_tok": 1})
    model = load_model(folder, LoraArgs(enable=False), False, BF16)
    model(torch.arange(8, device=GPU)).float().square().mean().backward()
    busy = model.layers[0].feed_forward.experts.w1.weight.grad.flatten(1).any(1)
    assert 1 <= busy.sum() <= 8


def test_the_swap_and_the_update_take_a_few_launches():
    trained = {str(i): torch.nn.Parameter(torch.randn(16, 64, device=GPU, dtype=BF16)) for i in range(400)}
    prepare_mixed_precision(trained.values(), BF16, FP32)
    optimizer = Optimizer(trained, OptimArgs(), max_norm=1.0, is_lora=True, reduce_dtype="float32")
    for _ in range(2):  # the first step also makes the moments
        for param in optimizer.params:
            param.grad = torch.randn_like(param)
        with torch.profiler.profile(acc_events=True) as profiler:
            upcast_mixed_precision(optimizer.params, FP32)
            optimizer.step(1e-3)
            downcast_mixed_precision(optimizer.params, BF16)
    launches = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert 0 < len(launches) < 80


def varied_run(folder, extra=None, **settings):
    """Rows that share their opening, in micro-batches of several lengths."""
    model = write_native_model(folder / "model", std=0.04, **SHAPE | (extra or {}))
    pairs = [("Say " * (i % 4 * 30) + str(i), "abc" * (5 + i % 50)) for i in range(60)]
    data = {"data.instruct_data": write_chats(folder / "chats.jsonl", pairs), "lora.rank": 16}
    sizes = {"seq_len": 1024, "num_microbatches": 2, "max_steps": 6, "eval_freq": 3, "optim.lr": 1e-3}
    return tiny_args(folder / "run", TUNED | data | sizes | settings, model_id_or_path=model)


def assert_same_up_to_rounding(run, other):
    for key, kind in (("loss", "train"), ("grad_norm", "train"), ("eval_loss", "eval")):
        assert read_metrics(run, key, kind) == pytest.approx(read_metrics(other, key, kind), rel=0.02), key
    weights = (torch.cat([x.flatten() for x in saved_weights(folder).values()]) for folder in (run, other))
    assert relative_error(*weights) < 0.02


def fallbacks(caplog):
    """The warnings that a faster way was given up. Advice on so short a run is beside the point."""
    warnings = [log.message for log in caplog.records if log.levelno >= logging.WARNING]
    return [
        warning
        for warning in warnings
        if re.search("compiled path|plain path|CUDA graph|cuda_graphs", warning)
    ]


@pytest.mark.parametrize(
    ("extra", "settings"),
    [
        ({}, {}),
        ({}, {"checkpoint": True, "base_dtype": "float8", "lora.train_tokens": [2, 5]}),
        ({}, {"base_dtype": "nf4", "optim.name": "schedule_free"}),
        ({}, {"param_dtype": "float16"}),
        ({}, {"lora.enable": False, "checkpoint": True}),
        ({}, {"lora.dropout": 0.1, "checkpoint": True}),
        (EXPERTS, {}),
    ],
)
def test_replayed_graphs_train_as_ordinary_passes_do(tmp_path, caplog, monkeypatch, extra, settings):
    if extra and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the host reads the routing")
    ordinary = run_training(varied_run(tmp_path / "ordinary", extra, cuda_graphs=False, **settings))
    assert None not in read_metrics(ordinary, "wps")  # nothing was compiled after the warm-up

    replays, plain_replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(id(graph)), plain_replay(graph))
    )
    replayed = run_training(varied_run(tmp_path / "replayed", extra, cuda_graphs=True, **settings))
    assert not fallbacks(caplog)
    assert len(replays) >= 6 + 3  # each step and each evaluation. Shared prefixes can join micro-batches
    assert 2 < len(set(replays)) < len(replays)
    assert_same_up_to_rounding(replayed, ordinary)


@pytest.mark.parametrize(("dtype", "base_dtype"), [(FP32, ""), (BF16, ""), (BF16, "float8"), (BF16, "nf4")])
def test_replayed_decoding_repeats_itself_and_trains_alike(tmp_path, caplog, monkeypatch, dtype, base_dtype):
    folder = write_native_model(tmp_path, std=0.04, **SHAPE)
    engine = OwnEngine(load_model(folder, LoraArgs(), False, dtype, base_dtype=base_dtype), None, GPU, dtype)
    replays, plain_replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), plain_replay(graph))
    )
    sampling = Sampling(150, temperature=1, batch_size=16, n=4)
    answers = answer_all(engine, PROMPTS, [3, 4], sampling)
    assert not fallbacks(caplog) and len(replays) > 100
    assert answers == answer_all(engine, PROMPTS, [3, 4], sampling)
    assert_trains_alike(engine, PROMPTS, answers, atol=1e-3 if dtype == FP32 else 0.15)


def test_full_tuning_compiles_once_for_long_and_short_batches(tmp_path, caplog):
    """The compiler has other kernels for a trained norm from 4,096 rows on."""
    settings = {"lora.enable": False, "seq_len": 8192, "num_microbatches": 1, "optim.lr": 1e-4}
    run = run_training(varied_run(tmp_path, {"dim": 1024}, **settings))
    assert not fallbacks(caplog)
    assert None not in read_metrics(run, "wps")


@pytest.mark.parametrize("fault", ["waits for the device", "computes something else"])
def test_a_run_goes_on_without_a_bad_recording(tmp_path, caplog, monkeypatch, fault):
    ordinary = run_training(varied_run(tmp_path / "ordinary", cuda_graphs=False))
    plain_loss = OwnEngine.loss_on_device

    def loss(engine, batch):
        if fault == "waits for the device":
            batch.loss_weights.sum().item()
        elif torch.cuda.is_current_stream_capturing() and torch.is_grad_enabled():
            return plain_loss(engine, batch) * 1.1
        return plain_loss(engine, batch)

    monkeypatch.setattr(OwnEngine, "loss_on_device", loss)
    assert_same_up_to_rounding(run_training(varied_run(tmp_path / "faulty")), ordinary)
    (warning,) = fallbacks(caplog)
    assert ("could not be recorded" if fault == "waits for the device" else "not replayed") in warning
    assert "Going on without CUDA graphs" in warning


def test_a_faulty_kernel_is_caught_and_the_run_goes_on_without_it(tmp_path, caplog, monkeypatch):
    plain = run_training(varied_run(tmp_path / "plain", compile=False))
    halve_the_gradient_of_a(monkeypatch)
    assert_same_up_to_rounding(run_training(varied_run(tmp_path / "faulty")), plain)
    (warning,) = fallbacks(caplog)
    assert "lora_A is 50." in warning.replace("49.", "50.") and "without fused LoRA" in warning


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text", "gemma4"])
def test_the_check_of_apples_gpu_works_across_two_devices(tmp_path, caplog, monkeypatch, family):
    caplog.set_level(logging.INFO, "finetune")
    monkeypatch.setattr(hardware, "has_apple_gpu", lambda: True)
    monkeypatch.setattr(hardware, "APPLE_GPU", torch.device("cuda", 0))
    settings = {"param_dtype": "auto", "lora.train_tokens": [2, 5] if family == "qwen3" else []}
    run_training(tiny_args(tmp_path, settings, model_id_or_path=family_folder(family)))
    assert "Apple's GPU agrees with the CPU" in caplog.text


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt_oss", "qwen3_5_moe_text", "phi3"])
def test_other_families_pass_the_check(tmp_path, caplog, family):
    caplog.set_level(logging.INFO, "finetune")
    settings = TUNED | {"lora.rank": 8, "checkpoint": True, "no_eval": True, "seq_len": 256}
    run_training(tiny_args(tmp_path, settings, model_id_or_path=family_folder(family)))
    assert not fallbacks(caplog)
    print(*(line for line in caplog.messages if "agrees" in line))
    assert "The compiled path agrees" in caplog.text


def test_a_resumed_run_is_equal_up_to_rounding(tmp_path):
    constant = {"optim.schedule": "constant", "optim.pct_start": 0}
    whole = run_training(varied_run(tmp_path / "whole", **constant))
    run_training(varied_run(tmp_path / "halves", max_steps=3, **constant))
    assert_same_up_to_rounding(run_training(varied_run(tmp_path / "halves", **constant)), whole)


@pytest.mark.parametrize("base_dtype", ["float8", "nf4"])
def test_a_quantised_run_is_scored_and_answers_on_quantised_weights(tmp_path, base_dtype):
    run, out = run_training(varied_run(tmp_path, base_dtype=base_dtype)), tmp_path / "scores.json"
    options = ["--base_dtype", base_dtype, "--generate", "--max_tokens", "4", "--out", str(out)]
    run_command(eval_command, "eval", [str(run), *options])
    logged = read_metrics(run, "eval_loss", "eval")[-1]
    assert json.loads(out.read_text())["tuned"]["loss"] == pytest.approx(logged, rel=0.005)


@pytest.mark.parametrize("settings", [{}, {"lora.enable": False}, {"base_dtype": "float8"}])
def test_pairs_train_on_the_compiled_path_as_on_the_plain_one(tmp_path, caplog, settings):
    model = write_native_model(tmp_path / "model", std=0.04, **SHAPE)
    sizes = {"seq_len": 512, "max_steps": 4, "optim.lr": 1e-4, "lora.rank": 16}
    settings = TUNED | sizes | settings | {"model_id_or_path": model}
    tuned = run_training(pair_args(tmp_path / "tuned", settings))
    assert not fallbacks(caplog)
    assert None not in read_metrics(tuned, "wps")  # nothing was compiled after the warm-up
    assert read_metrics(tuned, "loss")[0] == pytest.approx(math.log(2), abs=0.005)
    plain = run_training(pair_args(tmp_path / "plain", settings, compile=False))
    for key in ("loss", "grad_norm", "logps/chosen", "logps/rejected"):
        assert read_metrics(tuned, key) == pytest.approx(read_metrics(plain, key), rel=0.1, abs=0.01), key


def test_diffusion_trains_without_cudnn_and_logs_its_share_of_the_peak(tmp_path):
    pytest.importorskip("av")
    from tests.tiny_pipelines import blotches, pipeline_folder

    (tmp_path / "images").mkdir()
    for index in range(3):
        blotches(index, 64, 64).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"images/{index}.txt").write_text("a red square")
    images = {"data_root": str(tmp_path / "images"), "image_resolution_buckets": [[64, 64]]}
    (tmp_path / "datasets.json").write_text(json.dumps({"datasets": [images]}))
    data, model = DataArgs(dataset_config=str(tmp_path / "datasets.json")), str(pipeline_folder("flux"))

    def train(name, **settings):
        return run_training(TrainArgs(data, model, str(tmp_path / name), max_steps=3, **settings))

    wanted = read_metrics(train("plain", param_dtype="float32", compile=False), "grad_norm")
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profiler:
        run = train("bf16", compile=False)
    kernels = {event.key for event in profiler.key_averages() if "_scaled_dot_product" in event.key}
    assert kernels and not any("cudnn" in name for name in kernels)
    assert read_metrics(run, "grad_norm") == pytest.approx(wanted, rel=0.1)

    compiled = train("compiled")
    assert read_metrics(compiled, "grad_norm") == pytest.approx(wanted, rel=0.1)
    assert read_metrics(compiled, "wps")[0] is None
    assert not peak_flops(GPU) or 0 < read_metrics(compiled, "mfu")[-1] < 1


def test_heads_too_small_for_the_kernel_take_the_plain_path(tmp_path, caplog):
    run = run_training(varied_run(tmp_path, {"head_dim": 8}))
    (warning,) = fallbacks(caplog)
    assert "by the plain path" in warning and read_metrics(run, "loss")[-1] < read_metrics(run, "loss")[0]


@pytest.mark.parametrize(
    "settings",
    [{"cuda_graphs": True}, {"cuda_graphs": False, "base_dtype": "float8"}, {"checkpoint": "offload"}],
)
def test_the_loop_neither_waits_nor_recompiles_and_fits_its_estimate(tmp_path, monkeypatch, settings):
    shape = {"dim": 1024, "hidden_dim": 3584, "n_heads": 8, "head_dim": 128, "n_layers": 8}
    model = write_native_model(tmp_path / "model", std=0.02, **shape)
    data = write_chats(tmp_path / "chats.jsonl", [(f"{i:03}", "x" * 488) for i in range(400)])
    settings = settings | TUNED | {"data.instruct_data": data, "data.share_prefixes": False, "lora.rank": 16}
    sizes = {"seq_len": 16384, "num_microbatches": 2, "max_steps": 6, "optim.lr": 1e-3}
    args = tiny_args(tmp_path / "run", settings | sizes, model_id_or_path=model, no_eval=True)
    estimates, plain_peak = [], MemoryModel.peak
    monkeypatch.setattr(MemoryModel, "peak", lambda *a: estimates.append(plain_peak(*a)) or estimates[-1])

    def strict_from_step_three(optim, step, total_steps):
        torch.cuda.set_sync_debug_mode("error" if 2 <= step < total_steps else "default")
        torch.compiler.set_stance("fail_on_recompile" if 2 <= step < total_steps else "default")
        return 1e-3

    monkeypatch.setattr("train.learning_rate", strict_from_step_three)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    try:
        run = run_training(args)
    finally:
        strict_from_step_three(None, 0, 0)
    peak, peak_reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(f"Estimate {estimates[-1]:,.0f}, tensors {peak - allocated:,}, held {peak_reserved - reserved:,}")
    assert read_metrics(run, "loss")[-1] < read_metrics(run, "loss")[0]
    assert not peak_flops(GPU) or all(0 < share < 1 for share in read_metrics(run, "mfu")[1:])
    assert estimates[-1] == pytest.approx(peak - allocated, rel=0.15)
    assert peak_reserved - reserved < 1.4 * estimates[-1]  # no pass's memory is held twice
