"""Every fast or lean path gives the plain path's gradients, and really keeps less.

Without a GPU the compiled path is still traced and partitioned as it would be there, but its graphs
run on PyTorch's reference kernels.
"""

import sys
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import finetune.loss
from finetune.args import LoraArgs
from finetune.build.memory import GIB, Keep, MemoryModel, MemoryPlan
from finetune.engine.own import OwnEngine
from finetune.errors import UserError
from finetune.loss import CHUNK_LOGITS, summed_loss
from finetune.model.formats.native import args_from_params
from finetune.model.formats.reader import read_args
from finetune.model.kernels.attention import lay_out_compiled
from finetune.model.rope import rotation_at
from finetune.ranks.group import get_device
from finetune.ranks.hardware import resolve_compile
from finetune.wrapped_model import load_model
from tests.test_utils import (
    MODEL_PATH,
    assert_same_run,
    read_metrics,
    run_training,
    tiny_args,
    write_chats,
    write_native_model,
)
from tests.tiny_models import TOKENS, family_folder

emulates_float8 = pytest.mark.skipif(torch.__version__ < "2.13", reason="the CPU lacks FP8 with row scales")


def loss_and_gradients(model, tokens=TOKENS, seqlens=(50, 30), **forward):
    generator = torch.Generator().manual_seed(1)
    params = [param for param in model.parameters() if param.requires_grad]
    with torch.no_grad():
        for name, param in model.named_parameters():
            if "lora_B" in name:
                param.copy_(torch.randn(param.shape, generator=generator) * 0.05)
    torch.manual_seed(0)
    tokens = tokens.to(get_device())
    loss = torch.nn.functional.cross_entropy(model(tokens, seqlens, **forward).float(), tokens.roll(-1))
    return [loss.detach(), *torch.autograd.grad(loss, params)]


@pytest.mark.parametrize("lora", [LoraArgs(rank=4, dropout=0.2), LoraArgs(enable=False)])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_every_plan_gives_the_same_gradients(family, lora):
    def results(*keeps, tile=None):
        return loss_and_gradients(
            load_model(family_folder(family), lora, MemoryPlan(keeps, tile), torch.float32)
        )

    wanted = results(*[Keep.EVERYTHING] * 3)
    torch.testing.assert_close(results(Keep.INPUT, Keep.ATTENTION, Keep.PRODUCTS), wanted)
    torch.testing.assert_close(results(*[Keep.INPUT_ON_HOST] * 3), wanted)
    lora = LoraArgs(lora.enable, lora.rank)  # tiles draw their dropout masks in another order
    torch.testing.assert_close(results(*[Keep.INPUT_ON_HOST] * 3, tile=32), results(*[Keep.EVERYTHING] * 3))


class BreakingTiesTheOtherWay(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op != torch.ops.aten.topk.default:
            return op(*args, **kwargs or {})
        values, chosen = op(args[0], args[1] + 1)
        runner_up_for_last = [*range(args[1] - 1), args[1]]
        return values[:, runner_up_for_last], chosen[:, runner_up_for_last]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text", "gemma4_moe", "gpt_oss"])
def test_recomputing_keeps_the_forward_passs_routing(family):
    def gradients(keep, tile=None):
        model = load_model(folder, LoraArgs(enable=False), MemoryPlan((keep,) * layers, tile), torch.float32)
        loss = model(TOKENS).square().mean()
        with BreakingTiesTheOtherWay():
            return torch.autograd.grad(loss, [param for param in model.parameters() if param.requires_grad])

    folder = family_folder(family)
    layers = read_args(folder).n_layers
    wanted = gradients(Keep.EVERYTHING)
    for plan in [*((keep,) for keep in list(Keep)[1:]), (Keep.INPUT, 32)]:
        torch.testing.assert_close(gradients(*plan), wanted)


@pytest.mark.parametrize("trains_head", [True, False])
def test_the_chunked_loss_is_cross_entropy(monkeypatch, trains_head):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 7 * 50)
    torch.manual_seed(0)
    hidden, head = torch.randn(30, 8, requires_grad=True), torch.randn(50, 8, requires_grad=trains_head)
    targets, counts = torch.randint(50, (30,)), torch.randint(4, (30,)).float()
    with Tensors() as seen:
        got = summed_loss(hidden, head, targets, counts)
    wanted = (torch.nn.functional.cross_entropy(hidden @ head.T, targets, reduction="none") * counts).sum()
    inputs = [hidden, head][: 1 + trains_head]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss / 3, inputs)] for loss in (got, wanted)))
    assert seen.largest < 30 * 50 * 4 / 3


class Tensors(TorchDispatchMode):
    """Counts the bytes of the tensors made under it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak, self.largest = set(), 0, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **kwargs or {})
        given = {
            id(x.untyped_storage())
            for x in tree_leaves(args)
            if type(x) in (torch.Tensor, torch.nn.Parameter)
        }
        for tensor in tree_leaves(output):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.live and id(storage) not in given:
                    self.live.add(id(storage))
                    self.now += storage.nbytes()
                    self.peak, self.largest = max(self.peak, self.now), max(self.largest, storage.nbytes())
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return output

    def _free(self, key, size):
        self.live.discard(key)
        self.now -= size


WIDE = {"dim": 64, "n_layers": 6, "hidden_dim": 224, "head_dim": 16, "n_kv_heads": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keep", "settings"),
    [
        (Keep.EVERYTHING, {}),
        (Keep.PRODUCTS, {}),
        (Keep.ATTENTION, {}),
        (Keep.INPUT, {"base_dtype": "float8"}),
        (Keep.INPUT, {"lora.enable": False}),
        (Keep.EVERYTHING, {"lora.enable": False}),
        (Keep.INPUT, {"lora.enable": False, "num_microbatches": 2}),
        (Keep.INPUT, {"lora.enable": False, "num_microbatches": 2, "param_dtype": "bfloat16"}),
    ],
)
def test_the_estimate_is_near_the_measured_peak(tmp_path, monkeypatch, keep, settings):
    model = write_native_model(tmp_path / "model", **WIDE)
    data = write_chats(tmp_path / "long.jsonl", [(str(i), "x" * 116) for i in range(8)])
    settings = settings | {"data.instruct_data": data, "data.share_prefixes": False, "no_eval": True}
    args = tiny_args(
        tmp_path / "run", settings, model_id_or_path=model, seq_len=512, max_steps=2, no_ckpt=True
    )
    plan, estimates = MemoryPlan((keep,) * WIDE["n_layers"]), []
    monkeypatch.setattr(
        MemoryModel, "choose", lambda self, _: (estimates.append(self.peak(plan)), (plan, ""))[1]
    )
    with Tensors() as seen:
        run_training(args)
    assert estimates[0] == pytest.approx(seen.peak, rel=0.1)


MISTRAL_7B = args_from_params(
    {
        "dim": 4096,
        "n_layers": 32,
        "head_dim": 128,
        "hidden_dim": 14336,
        "n_heads": 32,
        "n_kv_heads": 8,
        "vocab_size": 32768,
        "norm_eps": 1e-5,
    }
)


def plan_for(gib, **settings):
    args = tiny_args("run", {"lora.rank": 16} | settings)
    return MemoryModel(args, MISTRAL_7B, torch.bfloat16, "cuda", compiled=True).choose(gib * GIB)


def test_auto_gives_up_speed_only_as_memory_runs_short():
    unfused = {"lora.target_modules": ["wq", "wv"], "seq_len": 8192}
    plans = [plan_for(gib, **unfused)[0] for gib in (78, 44, 22, 19.8, 18.5)]
    assert [max(plan.keeps) for plan in plans] == [0, 1, 2, 3, 4] and not any(plan.tile for plan in plans)
    plan, line = plan_for(48, seq_len=262144)
    assert plan.tile and "may not fit" not in line
    assert "may not fit" not in plan_for(8, seq_len=2048, base_dtype="nf4")[1]
    advice = plan_for(8, seq_len=2048, base_dtype="float8")[1]
    assert "`base_dtype: nf4`" in advice and "float8" not in advice and "checkpoint: offload" not in advice
    assert set(plan_for(8, seq_len=2048, checkpoint=False)[0].keeps) == {Keep.EVERYTHING}


def test_auto_tiles_and_offloads_only_as_much_as_is_needed():
    plan, _ = plan_for(23.4, seq_len=32768)
    assert not plan.tile and 0 < plan.keeps.count(Keep.INPUT_ON_HOST) < 28
    plans = [plan_for(gib, seq_len=131072)[0] for gib in (60, 37, 30)]
    assert [plan.tile for plan in plans] == [None, 65536, 16384]
    assert Keep.INPUT in plans[0].keeps


def test_running_out_of_memory_names_what_helps(tmp_path, monkeypatch):
    monkeypatch.setattr(OwnEngine, "loss", lambda engine, batch: torch.empty(2**50, device=engine.device))
    with pytest.raises(UserError, match="`checkpoint: auto`.*`batch_size`.*`seq_len`.*`base_dtype"):
        run_training(tiny_args(tmp_path, batch_size=2, checkpoint=False))


def test_offloaded_inputs_leave_the_device():
    inputs = []
    model = load_model(MODEL_PATH, LoraArgs(), MemoryPlan((Keep.INPUT_ON_HOST,) * 2), torch.float32)
    model.layers[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    output = model(TOKENS)
    assert output.requires_grad and inputs[0]() is None


@pytest.fixture
def compiled_path(monkeypatch):
    """Takes the GPU's choices on the CPU. Gives the list of the graphs that were compiled."""
    graphs = []

    def backend(graph, inputs, options=None):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    for module in ("finetune.engine.own", "finetune.build.speedups"):
        monkeypatch.setattr(f"{module}.has_flex_attention", lambda device: True)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *args: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr("finetune.loss._compiled_score", finetune.loss._compiled_score.__wrapped__)
    torch._dynamo.reset()
    return graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "attention_graphs"),
    [
        ({}, 2),  # fused blocks: training and evaluation
        # Whole blocks: the last and the rest, in both modes. A trained row makes the first like the rest.
        pytest.param(
            {"lora.target_modules": ["wq", "w2"], "lora.train_tokens": [2]}, 4, marks=pytest.mark.matrix
        ),
    ],
)
def test_the_compiled_path_trains_as_the_plain_one_and_compiles_only_at_the_start(
    tmp_path, compiled_path, settings, attention_graphs
):
    # Micro-batches that are padded to 256 and to 512 tokens.
    sizes = {"seq_len": 500, "packs_per_step": 2, "epochs": 1.1, "max_steps": None}
    settings = settings | sizes | {"model_id_or_path": family_folder("qwen2"), "checkpoint": True}
    tuned = run_training(tiny_args(tmp_path / "tuned", settings, compile=True))
    plain = run_training(tiny_args(tmp_path / "plain", settings))
    assert_same_run(tuned, plain, tolerance=1e-3)
    assert sum("flex_attention" in graph.print_readable(False) for graph in compiled_path) == attention_graphs
    assert None not in read_metrics(tuned, "wps")


def test_a_kernel_that_does_not_compile_ends_in_the_plain_path(tmp_path, monkeypatch, caplog, compiled_path):
    def fails(graph, inputs, options=None):
        raise RuntimeError("out of resource: shared memory\nand pages more")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fails))
    monkeypatch.setattr("finetune.engine.training.resolve_compile", lambda setting, *_: setting is not False)
    fallen_back = run_training(tiny_args(tmp_path / "auto", compile="auto", checkpoint=True))
    assert_same_run(fallen_back, run_training(tiny_args(tmp_path / "plain")))
    assert "Going on by the plain path" in caplog.text and "out of resource" in caplog.text
    with pytest.raises(UserError, match="The compiled path failed: .*out of resource.*Set `compile: false`"):
        run_training(tiny_args(tmp_path / "true", compile=True))


@pytest.mark.parametrize(
    ("compiler", "shared_kib", "dtype", "reason"),
    [
        (sys.executable, 100, torch.bfloat16, ""),
        (sys.executable, 164, torch.float32, ""),
        (sys.executable, 100, torch.float32, "shared memory"),
        ("no-such-compiler", 228, torch.bfloat16, "a C compiler"),
    ],
)
def test_auto_compiles_only_where_it_can(monkeypatch, caplog, compiler, shared_kib, dtype, reason):
    card = SimpleNamespace(shared_memory_per_multiprocessor=shared_kib * 1024)
    monkeypatch.setattr("finetune.ranks.hardware.has_flex_attention", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setenv("CC", compiler)
    assert resolve_compile("auto", torch.device("cuda"), dtype) == (not reason)
    assert reason in caplog.text and bool(caplog.text) == bool(reason)
    if reason:
        with pytest.raises(UserError, match=reason):
            resolve_compile(True, torch.device("cuda"), dtype)


def saved_bytes_per_token(model, tokens):
    """What a forward pass leaves for the backward pass, apart from the parameters themselves."""
    own = {param.untyped_storage().data_ptr() for param in model.parameters()}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    layout = lay_out_compiled(np.arange(len(tokens)) % 100, model.args.windows, tokens.device)
    x = torch.randn(len(tokens), model.args.dim, dtype=torch.bfloat16, requires_grad=True)
    rotation = rotation_at(layout.positions, model.args.rope, model.args.head_dim, x.dtype)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.layers[0](x, rotation, layout.attend[0], None)
    return sum(size for pointer, size in saved.items() if pointer not in own) / len(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("keep", "base_dtype"),
    [
        (Keep.EVERYTHING, ""),
        (Keep.PRODUCTS, ""),
        (Keep.ATTENTION, ""),
        pytest.param(Keep.EVERYTHING, "float8", marks=emulates_float8),
        pytest.param(Keep.PRODUCTS, "float8", marks=emulates_float8),
        (Keep.EVERYTHING, "nf4"),
        (Keep.INPUT, "nf4"),
    ],
)
def test_compiled_blocks_keep_what_the_plan_says(
    tmp_path, monkeypatch, compiled_path, keep, base_dtype, fused
):
    """The compiler can silently keep more, such as a widened or transposed copy of each weight."""
    monkeypatch.setattr("finetune.model.quantised.has_float8_kernel", lambda *args: True)
    # A symbolic length is slow to trace. Training tests it, except with quantised products.
    if fused or not base_dtype or keep != Keep.EVERYTHING:
        monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda *args: None)
    folder = write_native_model(tmp_path, dim=128, hidden_dim=448, head_dim=32, n_heads=4, n_layers=1)
    # The other four adapters would save the same inputs as these, and each takes long to trace.
    lora = LoraArgs(rank=16) if fused else LoraArgs(rank=2, target_modules=["wq", "w1", "w2"])
    plan = MemoryPlan((keep,))
    model = load_model(folder, lora, plan, torch.bfloat16, base_dtype=base_dtype, compile=True)
    args = tiny_args("run", {"lora.rank": lora.rank, "lora.target_modules": lora.target_modules}, seq_len=1)
    memory = MemoryModel(args, model.args, torch.bfloat16, "cuda", compiled=True)
    rotation = 0 if fused and keep == Keep.INPUT else 2 * 32 * 2  # saved too, but one for all blocks
    measured = saved_bytes_per_token(model, torch.arange(256)) - rotation
    assert measured == pytest.approx(memory._kept(0, keep), rel=0.1)


def test_one_long_document_takes_the_causal_kernel_in_tiles(tmp_path, compiled_path):
    folder, plan = write_native_model(tmp_path, n_layers=1), MemoryPlan((Keep.INPUT_ON_HOST,), tile=32)
    tuned = load_model(folder, LoraArgs(enable=False), plan, torch.float32, compile=True)
    plain = load_model(folder, LoraArgs(enable=False), False, torch.float32)
    torch.testing.assert_close(*(loss_and_gradients(model, seqlens=None) for model in (tuned, plain)))
    attention, feed_forward = (
        graph.print_readable(False) for graph in compiled_path
    )  # tiles of any size share one
    assert "is_causal = True" in attention and "silu" in feed_forward
