"""What is Gemma's own. test_conformance.py compares its training with transformers, as for every family."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from finetune.args import LoraArgs
from finetune.build.base_model import find_model
from finetune.build.memory import Keep, MemoryModel, MemoryPlan
from finetune.commands.export import export
from finetune.engine.kv_cache import KeyValueCache
from finetune.engine.sampler import Answer, Sampling, _Writer
from finetune.errors import UserError
from finetune.loss import CHUNK_LOGITS, summed_loss
from finetune.model.attention import lay_out, one_document
from finetune.model.formats.adapters import adapted_reader
from finetune.model.formats.reader import WeightReader
from finetune.model.kernels.attention import FLEX_OPTIONS, flex_options
from finetune.wrapped_model import load_model
from tests.build.test_speedups import Tensors, compiled_path  # noqa: F401
from tests.model.test_model import assert_logits_match, edited_copy, our_logits
from tests.test_utils import (
    assert_same_run,
    last_checkpoint,
    read_metrics,
    run_training,
    tiny_args,
    train_on_ranks,
    write_chats,
)
from tests.tiny_models import FAMILIES, TOKENS, family_folder, their_logits, their_model, write_model


def with_text_config(family, copy, drop=(), **fields):
    folder = family_folder(family)
    config = json.loads((folder / "config.json").read_text())
    if "text_config" not in config:
        return edited_copy(folder, copy, drop=drop, **fields)
    kept = {key: value for key, value in config["text_config"].items() if key not in drop}
    return edited_copy(folder, copy, text_config=kept | fields)


LINEAR = {"rope_type": "linear", "factor": 8.0}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.6, "factor": 2.0}
OWN_ROPE = {"sliding_attention": LINEAR | {"rope_theta": 50.0}, "full_attention": PROPORTIONAL}


@pytest.mark.parametrize(
    ("family", "drop", "fields"),
    [
        (
            "gemma3",
            ["rope_parameters", "layer_types", "query_pre_attn_scalar", "hidden_activation", "rms_norm_eps"],
            {"rope_scaling": LINEAR, "sliding_window_pattern": 3},
        ),
        ("gemma3", ["rope_parameters"], {"rope_theta": 300.0, "rope_local_base_freq": 20.0}),
        # Without `attention_k_eq_v`, the number of global key heads is not read.
        ("gemma4", ["per_layer_config"], {"global_head_dim": 24, "num_global_key_value_heads": 1}),
        ("gemma4", [], {"rope_parameters": OWN_ROPE}),
        (
            "gemma4_moe",
            ["per_layer_config", "layer_types", "rope_parameters"],
            {"global_head_dim": 24, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_published_spellings_and_defaults(tmp_path, family, drop, fields):
    assert_logits_match(with_text_config(family, tmp_path / "model", drop, **fields))


def test_the_unified_model_matches_transformers(tmp_path):
    text = {"model_type": "gemma4_unified_text", "attention_bias": True, "tie_word_embeddings": False}
    text |= {"enable_moe_block": False, "final_logit_softcapping": 2.0}
    assert_logits_match(write_model(tmp_path, "gemma4_moe", **text, wrapper={"model_type": "gemma4_unified"}))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"hidden_activation": "silu"}),
        ("gemma3", {"rope_parameters": LINEAR}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"num_kv_shared_layers": 4}),
        ("gemma4", {"vocab_size_per_layer_input": 100}),
        ("gemma4", {"final_logit_softcapping": 0}),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 24}}}),
        ("gemma4_moe", {"top_k_experts": None}),
    ],
)
def test_other_maths_is_refused_by_name(tmp_path, family, fields):
    with pytest.raises(UserError, match=min(fields)):
        find_model(with_text_config(family, tmp_path / "model", **fields))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_chunked_loss_has_the_softcap(monkeypatch, compiled_path, compiled):  # noqa: F811
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 7 * 50)
    torch.manual_seed(0)
    hidden, head = torch.randn(29, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets, counts = torch.randint(50, (29,)), torch.randint(4, (29,)).float()
    got = summed_loss(hidden, head, targets, counts, compiled, softcap=3.0)
    wanted = (F.cross_entropy(3 * torch.tanh(hidden @ head.T / 3), targets, reduction="none") * counts).sum()
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(loss, [hidden, head])] for loss in (got, wanted))
    )
    assert len(compiled_path) == int(compiled)


def test_sampling_has_the_softcap():
    """Greedy text cannot show it. Without the cap, the first token would be all but certain."""
    answers = [Answer(number) for number in range(200)]
    states, table = torch.full((200, 1), 50.0), torch.tensor([[1.0], [0.5]])
    tokens = _Writer(Sampling(temperature=1), [], None, None).head(answers, states, table, softcap=2.0)[:, 0]
    assert 70 < tokens.sum() < 130


@torch.no_grad()
def test_borrowing_layers_take_no_room_in_the_cache_and_run_only_the_wanted_rows():
    model = load_model(family_folder("gemma4"), LoraArgs(enable=False), False, torch.float32)
    lengths = []
    for block in model.layers:
        block.mlp.register_forward_hook(lambda _, inputs, output: lengths.append(len(output)))
    cache = KeyValueCache(model.args, torch.device("cpu"))
    positions = np.arange(len(TOKENS))
    layout = lay_out(positions, model.args.windows, cache.device, torch.float32)
    tokens, layout, rows = cache.add(TOKENS, layout, [positions], np.zeros(1, int), most=1)
    model(tokens, layout=layout, rows=rows)
    assert sorted(cache.pools[0]) == [0, 1, 2] and lengths == [80, 80, 1, 1, 1]


def test_unused_keys_and_values_and_trained_tokens_reach_the_exports(tmp_path):
    """As published, the layers that borrow have matrices that nothing reads."""
    folder = edited_copy(family_folder("gemma4"), tmp_path / "model")
    unused = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.randn(32, 32)}
    save_file(load_file(folder / "model.safetensors") | unused, folder / "model.safetensors")
    settings = {"model_id_or_path": folder, "lora.train_tokens": [2, int(TOKENS[0])], "no_eval": True}
    run = run_training(tiny_args(tmp_path / "run", settings))

    export(str(run), str(tmp_path / "merged"))
    exported = load_file(tmp_path / "merged/model.safetensors")
    torch.testing.assert_close({key: exported[key] for key in unused}, unused, atol=0, rtol=0)
    theirs = PeftModel.from_pretrained(their_model(folder), last_checkpoint(run) / "peft")
    torch.testing.assert_close(our_logits(tmp_path / "merged"), their_logits(theirs), atol=1e-4, rtol=0)


def test_peft_s_adapter_on_the_projection_outside_the_layers_merges(tmp_path):
    config = LoraConfig(r=2, target_modules=["per_layer_model_projection"], init_lora_weights=False)
    theirs = get_peft_model(their_model(family_folder("gemma4")), config)
    theirs.save_pretrained(tmp_path)
    got = adapted_reader(tmp_path, WeightReader(family_folder("gemma4")))("per_layer_model_projection.weight")
    wanted = theirs.merge_and_unload().model.language_model.per_layer_model_projection.weight
    torch.testing.assert_close(got, wanted)


SHORT_RUN = {"seq_len": 64, "packs_per_step": 3, "max_steps": 2, "optim.eps": 1e-3}


@pytest.mark.slow
def test_shared_keys_keep_their_gradient_on_two_ranks(tmp_path):
    settings = SHORT_RUN | {"model_id_or_path": family_folder("gemma4")}
    kinds = {
        "lora": {"checkpoint": "offload"},
        "full": {"lora.enable": False, "checkpoint": True},
    }
    train_on_ranks(2, [tiny_args(tmp_path / name, settings | kind) for name, kind in kinds.items()])
    lora = run_training(tiny_args(tmp_path / "lora alone", settings))
    full = run_training(tiny_args(tmp_path / "full alone", settings | {"lora.enable": False}))
    for name, alone in {"lora": lora, "full": full}.items():
        assert_same_run(tmp_path / name, alone)


@pytest.mark.slow
def test_the_compiled_path_trains_as_the_plain_one_and_compiles_only_at_the_start(tmp_path, compiled_path):  # noqa: F811
    kinds = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    folder = write_model(tmp_path / "model", "gemma4", **kinds)
    settings = {"model_id_or_path": folder, "seq_len": 300, "max_steps": 2, "checkpoint": True}
    settings |= {"no_eval": True, "lora.target_modules": ["k_proj", "q_proj"]}
    compiled = run_training(tiny_args(tmp_path / "compiled", settings, compile=True))
    plain = run_training(tiny_args(tmp_path / "plain", settings))
    assert read_metrics(compiled, "grad_norm") == pytest.approx(read_metrics(plain, "grad_norm"), rel=1e-3)
    assert sum("flex_attention" in graph.print_readable(False) for graph in compiled_path) == 2


@pytest.mark.parametrize(
    ("head_dim", "shared_kib", "block"),
    [(128, 100, None), (256, 228, None), (256, 100, 32), (512, 228, 32), (512, 164, 32), (512, 100, 16)],
)
def test_wide_heads_get_blocks_that_fit_shared_memory(head_dim, shared_kib, block):
    options = flex_options(head_dim, 2, shared_kib * 1024)
    assert options.get("BLOCK_M") == options.get("BLOCK_N2") == block
    assert options.items() >= FLEX_OPTIONS.items()


@pytest.mark.parametrize(("head_dim", "key_heads"), [(256, 1), (512, 4)])
def test_heads_too_wide_for_flash_attention_are_not_grouped_on_a_gpu(monkeypatch, head_dim, key_heads):
    """Grouped, they would fall to the kernel that holds a square of scores."""
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **_: k)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    q, k = (torch.zeros(1, heads, 3, head_dim, dtype=torch.bfloat16) for heads in (4, 1))
    assert one_document(q, k, k).size(1) == key_heads


def test_the_estimate_is_near_the_measured_peak(tmp_path, monkeypatch):
    shape = {"hidden_size": 128, "intermediate_size": 384, "hidden_size_per_layer_input": 32, "wrapper": None}
    model = write_model(
        tmp_path / "model", "gemma4", **shape, head_dim=32, global_head_dim=64, sliding_window=512
    )
    data = write_chats(tmp_path / "long.jsonl", [(str(i), "x" * 234) for i in range(8)])
    settings = {"data.instruct_data": data, "data.share_prefixes": False, "no_eval": True, "no_ckpt": True}
    plan, estimates = MemoryPlan((Keep.EVERYTHING,) * FAMILIES["gemma4"]["num_hidden_layers"]), []
    monkeypatch.setattr(
        MemoryModel, "choose", lambda self, _: (estimates.append(self.peak(plan)), (plan, ""))[1]
    )
    with Tensors() as seen:
        run_training(tiny_args(tmp_path / "run", settings, model_id_or_path=model, seq_len=1024, max_steps=2))
    assert estimates[0] == pytest.approx(seen.peak, rel=0.1)
