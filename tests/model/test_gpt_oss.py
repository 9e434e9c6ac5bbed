"""What the conformance tests leave out of gpt-oss: its published form, the fused kernel, and memory."""

import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig

from finetune.build.adapters import check_base_dtype
from finetune.build.memory import GIB, Keep, MemoryModel, MemoryPlan
from finetune.commands.export import export
from finetune.engine.sampler import Sampling, answer_all
from finetune.inference.saved import open_saved
from finetune.inference.session import load_engine
from finetune.model.attention import attend_with_sinks
from finetune.model.formats.hf import args_from_config
from finetune.model.formats.reader import parameter_shapes
from finetune.model.kernels.attention import lay_out_compiled
from tests.build.test_speedups import Tensors
from tests.inference.test_eval import scores
from tests.inference.test_generate import their_tokens
from tests.model.test_attention import CPU, assert_same_with_gradients, dense_mask, random_forest, written_out
from tests.model.test_published_quantised import write_mxfp4
from tests.test_utils import last_checkpoint, read_metrics, run_training, tiny_args, write_chats
from tests.tiny_models import TOKENS, their_logits, their_model, write_model

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "vocab_size": 201088,
}


def test_a_published_model_trains_generates_and_exports(tmp_path):
    folder = write_mxfp4(tmp_path)
    run = run_training(tiny_args(tmp_path / "run", model_id_or_path=folder, base_dtype="nf4"))
    logged = read_metrics(run, "eval_loss", "eval")
    assert logged[1] < logged[0]
    got = scores(tmp_path, run, "--base_dtype", "nf4", "--compare", "false")
    assert got["tuned"]["loss"] == pytest.approx(logged[1], abs=1e-5)

    theirs = PeftModel.from_pretrained(their_model(folder).float(), last_checkpoint(run) / "peft")
    export(str(run), str(tmp_path / "merged"))
    merged = their_model(tmp_path / "merged")
    torch.testing.assert_close(their_logits(merged), their_logits(theirs), atol=1e-4, rtol=0)

    prompt = TOKENS[:20].tolist()
    runner = load_engine(open_saved(str(run)).tuned_weights(), torch.float32)
    (answer,) = answer_all(runner, [prompt], [2], Sampling(max_tokens=12))
    assert answer.tokens == their_tokens(theirs, prompt, 12)


def test_the_fused_kernel_takes_sinks(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *args: None)
    positions = random_forest(np.random.default_rng(0), 256, 60)
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 256, 16, requires_grad=True) for heads in (4, 2, 2))
    sinks = torch.randn(4, requires_grad=True)
    (attend,) = lay_out_compiled(positions, (40,), CPU).attend
    compiled = torch.compile(attend_with_sinks, backend="aot_eager", fullgraph=True, dynamic=False)
    wanted = written_out(q, k, v, dense_mask(positions, 40), sinks)
    assert_same_with_gradients(compiled(attend, q, k, v, sinks), wanted, (q, k, v, sinks))


def test_a_silent_config_means_what_it_means_to_transformers():
    said_in_full = args_from_config(json.loads(AutoConfig.for_model(**GPT_OSS_20B).to_json_string()))
    silent = args_from_config(GPT_OSS_20B)
    assert vars(silent) | {"config_json": ""} == vars(said_in_full) | {"config_json": ""}


@pytest.mark.parametrize(("base_dtype", "gib"), [("", 80), ("float8", 40), ("nf4", 24)])
def test_the_20b_model_fits_the_cards_that_its_weights_allow(base_dtype, gib):
    model = args_from_config(GPT_OSS_20B)
    assert sum(shape.numel() for shape in parameter_shapes(model).values()) == pytest.approx(20.9e9, rel=0.01)
    check_base_dtype(base_dtype, model)
    args = tiny_args("run", {"lora.rank": 16}, seq_len=4096, base_dtype=base_dtype)
    memory = MemoryModel(args, model, torch.bfloat16, "cuda", compiled=True)
    assert "may not fit" not in memory.choose(gib * GIB)[1]
    assert "may not fit" in memory.choose(gib / 2 * GIB)[1]


def test_the_estimate_is_near_the_measured_peak(tmp_path, monkeypatch):
    shape = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_experts_per_tok": 4}
    model = write_model(tmp_path / "model", "gpt_oss", **shape)
    data = write_chats(tmp_path / "long.jsonl", [(str(i), "x" * 244) for i in range(8)])
    settings = {"data.instruct_data": data, "data.share_prefixes": False, "no_eval": True, "no_ckpt": True}
    args = tiny_args(tmp_path / "run", settings, model_id_or_path=model, seq_len=1024, max_steps=1)
    plan, estimates = MemoryPlan((Keep.EVERYTHING,) * 3), []

    def choose(memory, available):
        estimates.append(memory.peak(plan))
        return plan, ""

    monkeypatch.setattr(MemoryModel, "choose", choose)
    with Tensors() as seen:
        run_training(args)
    assert estimates[0] == pytest.approx(seen.peak, rel=0.1)
