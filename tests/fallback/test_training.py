"""Models that transformers runs train, answer and export as they do there with PEFT, each sample alone."""

import json
import math
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from finetune.args import LoraArgs
from finetune.build.base_model import find_model
from finetune.commands.export import export
from finetune.data.batches import build_batch
from finetune.engine.fallback import cut, in_rows, load_for_training
from finetune.engine.sampler import Sampling
from finetune.inference.session import Session
from finetune.ranks.mesh import Parallel
from finetune.tasks.inputs import open_inputs
from tests.fallback.models import CONFIGS, fallback_folder, write_model
from tests.inference.test_generate import finetune, their_tokens
from tests.model.test_conformance import assert_ten_steps_match, related_samples, their_summed_loss
from tests.preference.common import pair_args
from tests.test_utils import (
    assert_same_run,
    last_checkpoint,
    read_metrics,
    run_training,
    saved_weights,
    tiny_args,
    train_on_ranks,
)
from tests.tiny_models import TOKENS, family_folder, their_logits, their_model

OPTIM = {"optim.schedule": "constant", "optim.pct_start": 0, "optim.eps": 1e-4, "optim.lr": 3e-3}
REMEMBER = ("lfm2", "nemotron_h")  # their convolutions and states run on from one sample into the next


def fallback_args(run_dir, family, overrides=None, **top_level):
    return tiny_args(run_dir, overrides, model_id_or_path=fallback_folder(family), **top_level)


@pytest.mark.parametrize("family", CONFIGS)
def test_gradients_match_transformers_packed_or_padded(family):
    theirs = their_model(fallback_folder(family))
    their_loss = their_summed_loss(theirs, related_samples())
    their_loss.backward()

    args = fallback_args("run", family, seq_len=200, checkpoint=True)
    args.lora = LoraArgs(enable=False)
    base = find_model(args.model_id_or_path, backend="auto").open_weights()
    engine = load_for_training(args, base, Parallel(), torch.float32)
    assert bool(engine.packed_width) == (family not in REMEMBER)
    assert (engine.logit_rule is None) == (family == "phi")
    batches = engine.cut([build_batch(related_samples(), share_prefixes=True)])
    assert 1 < len(batches) < 4
    loss = sum(engine.loss(batch) for batch in batches)
    loss.backward()

    assert loss.item() == pytest.approx(their_loss.item(), rel=1e-5)
    for name, param in theirs.named_parameters(prefix="model"):
        wanted = param.grad.T if name in engine.model.transposed else param.grad
        assert (engine.model.get_parameter(name).grad - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5, name


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(fan_in_fan_out|missing adapter keys)")
@pytest.mark.parametrize("family", ["granite", "olmo3", "lfm2", "nemotron_h", "gpt2"])
def test_ten_steps_answers_scores_and_both_exports_match_peft(tmp_path, family):
    folder = fallback_folder(family)
    args = fallback_args(tmp_path / "run", family, OPTIM, max_steps=10)
    run = run_training(args)

    # A run that cannot move gives the initial adapter.
    start = fallback_args(tmp_path / "start", family, {"optim.lr": 0}, max_steps=1, no_eval=True)
    initial = last_checkpoint(run_training(start)) / "peft"
    theirs = PeftModel.from_pretrained(their_model(folder), initial, is_trainable=True)
    assert_ten_steps_match(run, args, theirs)

    wanted = their_logits(theirs)
    assert (wanted - their_logits(their_model(folder))).abs().max() > 0.01
    export(str(run), str(tmp_path / "merged"), shard_gb=2e-5)
    export(str(run), str(tmp_path / "adapter"), format="peft")
    for model in (
        their_model(tmp_path / "merged"),
        PeftModel.from_pretrained(their_model(folder), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(their_logits(model), wanted, atol=1e-4, rtol=0)
    index = json.loads((tmp_path / "merged/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == load_file(folder / "model.safetensors").keys()

    session = Session(str(run), "", False, 1, "", {"param_dtype": "float32"})
    prompts = [TOKENS[:30].tolist(), TOKENS[40:45].tolist(), TOKENS[50:64].tolist()]
    answers = session.answer(session.load("tuned"), prompts, Sampling(max_tokens=8))
    assert [answer.tokens for answer in answers] == [their_tokens(theirs, prompt, 8) for prompt in prompts]

    finetune("eval", run, "--param_dtype", "float32", "--out", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    during_the_run = read_metrics(run, "eval_loss", "eval")
    assert [scores["base"]["loss"], scores["tuned"]["loss"]] == pytest.approx(during_the_run, abs=1e-4)


def test_long_samples_get_a_row_each_and_padding_stays_within_the_capacity():
    batch = build_batch(related_samples(), share_prefixes=True)
    parts = cut([batch], capacity=100, packed_width=30)
    assert [part.sizes for part in parts] == [[79], [78], [39, 24], [19, 6]]
    assert [in_rows(part, 30).tokens.shape for part in parts] == [(1, 79), (1, 78), (2, 39), (1, 25)]
    assert sum(part.loss_weights.sum() for part in parts) == batch.loss_weights.sum()


def test_an_adapter_that_peft_made_for_conv1d_layers_is_merged(tmp_path):
    config = LoraConfig(
        r=2, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, init_lora_weights=False
    )
    theirs = get_peft_model(their_model(fallback_folder("gpt2")), config)
    theirs.save_pretrained(tmp_path / "adapter")
    export(str(tmp_path / "adapter"), str(tmp_path / "merged"))
    torch.testing.assert_close(their_logits(their_model(tmp_path / "merged")), their_logits(theirs))


def test_an_answer_ends_at_the_last_position_whatever_its_batch():
    session = Session(str(fallback_folder("gpt2")), "", False, 1, "", {"param_dtype": "float32"})
    prompts = [TOKENS.tolist() + TOKENS[:13].tolist(), TOKENS[:5].tolist(), TOKENS.tolist() * 2]
    near_the_end, short, too_long = session.answer(session.load("tuned"), prompts, Sampling(max_tokens=9))
    theirs = their_model(fallback_folder("gpt2"))
    assert (near_the_end.tokens, near_the_end.finish) == (their_tokens(theirs, prompts[0], 4), "length")
    assert short.tokens == their_tokens(theirs, prompts[1], 9)
    assert (too_long.tokens, too_long.finish) == ([], "length")


@pytest.mark.parametrize("lora", [True, False])
def test_a_bf16_run_with_dropout_resumes_exactly(tmp_path, lora):
    folder = write_model(tmp_path / "model", "gpt2", resid_pdrop=0.1)
    settings = {"model_id_or_path": folder, "param_dtype": "bfloat16", "lora.enable": lora, "ckpt_freq": 2}
    whole = run_training(tiny_args(tmp_path / "whole", settings))
    before, after = read_metrics(whole, "eval_loss", "eval")
    assert after < before

    shutil.copytree(whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint_000003"))
    resumed = run_training(tiny_args(tmp_path / "resumed", settings))
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), atol=0, rtol=0)


def test_only_the_adapter_s_dropout_acts_in_a_preference_run(tmp_path):
    folder = write_model(tmp_path / "model", "gpt2", n_positions=160, resid_pdrop=0.3, attn_pdrop=0.3)

    def losses(name, settings):
        settings = {
            "model_id_or_path": folder,
            "max_steps": 2,
            "no_eval": True,
        } | settings
        return read_metrics(run_training(pair_args(tmp_path / name, settings, checkpoint=True)), "loss")

    assert losses("still", {"optim.lr": 1e-20}) == pytest.approx([math.log(2)] * 2, abs=1e-5)
    plain, dropping = losses("plain", {}), losses("dropping", {"lora.dropout": 0.5})
    assert plain[0] == dropping[0] and plain[1] != pytest.approx(dropping[1], abs=1e-4)


@pytest.mark.slow
def test_two_ranks_shard_and_resume_to_the_result_of_one(tmp_path):
    kinds = {
        "gpt2": {"lora.enable": False},
        "nemotron_h": {"lora.enable": False},
        "lfm2": {"checkpoint": True},
    }

    def args_of(name, family, steps):
        settings = OPTIM | kinds[family] | {"packs_per_step": 3, "max_steps": steps, "eval_freq": 1}
        return fallback_args(tmp_path / name / family, family, settings)

    train_on_ranks(2, [args_of("two", family, steps) for family in kinds for steps in (1, 2)])
    for family in kinds:
        assert_same_run(tmp_path / "two" / family, run_training(args_of("one", family, 2)))

    # A full checkpoint is a folder that transformers loads.
    args = args_of("one", "nemotron_h", 2)
    (held_out,) = open_inputs(args).datasets.eval
    samples = [held_out.sample(index) for index in range(len(held_out.sizes))]
    theirs = their_model(last_checkpoint(args.run_dir) / "consolidated")
    loss = their_summed_loss(theirs, samples).item() / held_out.targets.sum()
    assert loss == pytest.approx(read_metrics(args.run_dir, "eval_loss", "eval")[-1], abs=1e-4)


def test_a_run_keeps_its_backend(tmp_path):
    settings = {"model_id_or_path": family_folder("llama"), "max_steps": 1}
    own = run_training(tiny_args(tmp_path / "own", settings))
    run = run_training(tiny_args(tmp_path / "run", settings, backend="transformers"))
    assert read_metrics(run, "loss") == pytest.approx(read_metrics(own, "loss"), abs=1e-5)

    run_training(tiny_args(run, settings, max_steps=2))  # with `auto`
    assert "transformers runs LlamaForCausalLM, without compiled blocks" in (run / "summary.txt").read_text()
    shutil.copytree(last_checkpoint(run), tmp_path / "moved")
    for path, is_fallback in ((run, True), (tmp_path / "moved", True), (own, False)):
        assert Session(str(path), "", False, 1, "", {}).args.is_fallback == is_fallback
    with pytest.raises(ValueError, match='`backend` was "transformers" and is now "own"'):
        run_training(tiny_args(run, settings, max_steps=3, backend="own"))
