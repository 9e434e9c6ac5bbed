"""A training pass: which attention kernels it can reach, its FLOPs, and what is said before the first."""

import logging
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from finetune.diffusion.network import keep_graphs_apart, without_cudnn_attention
from finetune.diffusion.task import DiffusionTask
from finetune.ranks.mesh import Parallel
from tests.test_utils import read_metrics, run_training
from tests.tiny_pipelines import FAMILIES, ROOT, diffusion_args


def args_of(name, **settings):
    return diffusion_args(name, ROOT / "unused", settings, batch_size=2)


def task_of(args):
    return DiffusionTask(args, None, Parallel(args.parallel))


def first_batch(task):
    return next(task.train_steps()).batches[0]


@contextmanager
def cudnn_flags():
    """Whether cuDNN was allowed, for each call of attention."""
    flags, attend = [], F.scaled_dot_product_attention

    def spy(*args, **kwargs):
        flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", spy)
        yield flags


def assert_cudnn_is_out_of_reach(task, batch):
    with cudnn_flags() as forward, torch.no_grad():
        task.loss(batch)
    with attention_backend("_native_cudnn"), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        with cudnn_flags() as both_passes:
            task.backward(batch, torch.tensor(1.0))
        assert torch.backends.cuda.cudnn_sdp_enabled() and not torch.backends.cuda.math_sdp_enabled()
        assert _AttentionBackendRegistry.get_active_backend()[0] == "_native_cudnn"
    assert len(both_passes) > len(forward) > 0  # so attention also ran going back
    assert not any(both_passes)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_pass_reaches_cudnn_whatever_the_caller_chose(name):
    task = task_of(args_of(name, checkpoint=True))
    assert_cudnn_is_out_of_reach(task, first_batch(task))


def test_of_a_models_own_backends_only_cudnn_is_replaced():
    task = task_of(args_of("flux"))
    batch = first_batch(task)
    for chosen, used in [("_native_cudnn", "native"), ("_native_math", "_native_math")]:
        task.model.set_attention_backend(chosen)
        with cudnn_flags() as flags:
            task.backward(batch, torch.tensor(1.0))
        assert flags and not any(flags)
        assert all(processor._attention_backend == used for processor in task.model.attn_processors.values())


def check_context_parallel_pass(args):
    """Run by tests/diffusion/test_layouts.py, which has two ranks started already."""
    task = task_of(args)
    step = next(task.train_steps())
    assert step.flops == sum(map(task.flop_counter.batch_flops, step.batches)) / 2 > 0
    assert_cudnn_is_out_of_reach(task, step.batches[0])


class Attend(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


def test_a_graph_in_memory_that_allowed_cudnn_is_not_reused():
    flags = []

    def compiler(graph, _):
        flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return graph

    theirs, ours, x = Attend(), Attend(), torch.randn(1, 1, 4, 8, requires_grad=True)
    torch.compile(theirs.forward, backend=compiler)(x)
    keep_graphs_apart([ours])
    with without_cudnn_attention([]):
        torch.compile(ours.forward, backend=compiler)(x)
    assert flags == [True, False]


def test_a_graph_on_disk_that_allowed_cudnn_is_not_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch._inductor.config.cpp, "vec_isa_ok", False)  # probing the CPU takes long
    block, x = Attend(), torch.randn(1, 1, 4, 8, requires_grad=True)

    def comes_from_disk(context):
        torch.compiler.reset()
        counters.clear()
        with context:
            output = torch.compile(block)(x)
            output.backward(torch.ones_like(output))
        return counters["aot_autograd"]["autograd_cache_hit"] == 1

    assert not comes_from_disk(nullcontext())
    assert not comes_from_disk(without_cudnn_attention([]))
    assert comes_from_disk(without_cudnn_attention([]))
    assert comes_from_disk(nullcontext())


def test_backward_scales_the_gradient_and_returns_the_plain_loss():
    task = task_of(args_of("ltx"))
    batch, params = first_batch(task), [param for param in task.model.parameters() if param.requires_grad]
    expected = task.loss(batch)
    gradients = torch.autograd.grad(expected, params)
    loss = task.backward(batch, torch.tensor(0.25))
    assert loss == expected and not loss.requires_grad
    torch.testing.assert_close([4 * param.grad for param in params], list(gradients))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in FAMILIES),
        ("cogvideox", {"lora.enable": False}),
        ("wan", {"lora.target_modules": ["blocks.1.attn1.to_q"]}),
    ],
)
def test_a_steps_flops_agree_with_torchs_count(name, settings):
    task = task_of(args_of(name, **settings))
    step = next(task.train_steps())
    task.model.requires_grad_(True)  # or some linear layers would run as bmm, and pass for attention
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as forward:
        for batch in step.batches:
            task.loss(batch)
    by_module = forward.get_flop_counts()
    attention = by_module["Global"][torch.ops.aten.bmm]
    adapters = sum(sum(counts.values()) for module, counts in by_module.items() if ".lora_" in module)
    frozen = forward.get_total_flops() - attention - adapters if task.args.lora.enable else 0
    assert step.flops == 3 * forward.get_total_flops() - frozen


def test_flops_are_counted_once_for_a_shape_and_not_for_idle_passes():
    task = task_of(args_of("cogview4"))
    batch, counter = first_batch(task), task.flop_counter
    flops = counter.batch_flops(batch)
    longer_text = {name: tensor.repeat(1, 2, 1) for name, tensor in batch.text.items()}
    with attention_backend("_native_cudnn"):
        assert counter.batch_flops(batch._replace(text=longer_text)) > flops > 0
    counter.model = None
    assert counter.batch_flops(batch) == flops
    assert counter.batch_flops(batch._replace(weight=0)) == 0


def test_blocks_that_compile_wrongly_are_run_plainly(tmp_path, monkeypatch, caplog):
    def wrong(graph, inputs):
        return lambda *given: [output * 1.5 for output in graph(*given)]

    def train(name, compile):
        return run_training(diffusion_args("ltx", tmp_path / name, {"compile": compile, "max_steps": 2}))

    plain = train("plain", False)
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=wrong))
    monkeypatch.setattr("finetune.diffusion.task.resolve_compile", lambda *_: True)
    assert read_metrics(train("faulty", "auto"), "grad_norm") == read_metrics(plain, "grad_norm")
    assert "from that of the plain path" in caplog.text and "Going on by the plain path" in caplog.text


def test_warming_up_tells_of_the_compiler_and_of_cuda_graphs(caplog):
    task = task_of(args_of("ltx"))
    task._check_compiled_blocks = lambda: None
    caplog.set_level(logging.INFO, "finetune")

    def said(device, compile, cuda_graphs):
        task.device, task.compiled, task.args.cuda_graphs = torch.device(device), compile, cuda_graphs
        caplog.clear()
        task.warm_up()
        return "\n".join(f"{record.levelname} {record.message}" for record in caplog.records)

    assert said("cpu", False, "auto") == said("cuda", False, False) == ""
    assert said("cpu", True, "auto").startswith("INFO The first step of each new size waits")
    assert said("cpu", False, True).startswith("WARNING Diffusion is not replayed")
    assert said("cuda", False, "auto").startswith("INFO Diffusion is not replayed")
