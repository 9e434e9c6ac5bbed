"""Each loss's gradient against TRL's GRPOTrainer on the same samples, and a teacher's against PyTorch."""

import functools
import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from finetune.commands.export import export
from finetune.run_dir import read_metrics
from tests.preference.common import PLAIN_STEPS, RATE, adapter_of
from tests.reinforcement.common import MAX_TOKENS, ROOT, ROWS, SAMPLES, talker, teacher, train_with
from tests.test_utils import last_checkpoint, run_training, tiny_args
from tests.tiny_models import their_model

STEPS = 2  # the second samples from updated weights
WEIGHTS = [0.2, 0.06]
CASES = {
    "dapo": {},
    "grpo with a KL, in small passes": {
        "reinforcement.loss": "grpo",
        "reinforcement.beta": 0.5,
        "seq_len": 26,
    },
    "dr_grpo in full, unshared": {
        "reinforcement.loss": "dr_grpo",
        "lora.enable": False,
        "data.share_prefixes": False,
    },
    "through transformers, with a KL": {"backend": "transformers", "reinforcement.beta": 0.5, "seq_len": 64},
}
STEPS_SEEN = []


def few_b(prompts, completions, completion_ids, is_flat, **_):
    """It skips one kind of answer. The second reward skips it too, so that such an answer has no reward."""
    STEPS_SEEN.append((prompts, completion_ids))
    texts = [completion[0]["content"] for completion in completions]
    return [
        None if text == "ab" else 0.5 if flat else -text.count("b")
        for text, flat in zip(texts, is_flat, strict=True)
    ]


async def brevity(completions, is_flat, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [None if flat or text == "ab" else -len(text) for text, flat in zip(texts, is_flat, strict=True)]


@functools.cache
def first_adapter():
    """One that is not zero, so that both of its matrices get a gradient, and the KL is not zero."""
    args = tiny_args(ROOT / "first", {"optim.lr": 3e-3}, model_id_or_path=talker(), no_eval=True)
    return run_training(args)


def their_start(is_lora):
    model = their_model(talker())
    if is_lora:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    return model


def our_steps(run_dir, rewards, settings):
    """Trains, and returns each step's prompts and sampled ids."""
    if settings.get("lora.enable", True):
        settings = settings | {
            "resume.path": last_checkpoint(first_adapter()) / "peft",
            "resume.load": "weights",
        }
    STEPS_SEEN.clear()
    train_with(
        rewards,
        run_dir,
        PLAIN_STEPS | {"data.instruct.shuffle": False} | settings,
        max_steps=STEPS,
        no_eval=True,
    )
    return list(STEPS_SEEN)


def update(model):
    params = [param for param in model.parameters() if param.requires_grad]
    norm = torch.nn.utils.clip_grad_norm_(params, math.inf).item()
    torch.optim.SGD(params, RATE).step()
    model.zero_grad()
    return norm


def assert_same_weights(run, model, is_lora):
    if is_lora:
        ours, theirs = adapter_of(run), get_peft_model_state_dict(model)
    else:
        export(str(run), str(run / "whole"))
        ours, theirs = their_model(run / "whole").state_dict(), model.state_dict()
    torch.testing.assert_close(ours, dict(theirs), atol=1e-4 * RATE, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_rewards(tmp_path, case):
    settings = CASES[case]
    steps = our_steps(tmp_path, [few_b, brevity], settings | {"reinforcement.weights": WEIGHTS})
    sampled = [tuple(ids) for _, step in steps for ids in step]
    assert len(set(sampled)) < len(sampled) and {ids[-1] == 2 for ids in sampled} == {True, False}

    is_lora, loss = settings.get("lora.enable", True), settings.get("reinforcement.loss", "dapo")
    config = GRPOConfig(
        tmp_path / "trl",
        loss_type=loss,
        scale_rewards="none" if loss == "dr_grpo" else "group",
        beta=settings.get("reinforcement.beta", 0),
        reward_weights=WEIGHTS,
        num_generations=SAMPLES,
        per_device_train_batch_size=3 * SAMPLES,
        max_completion_length=MAX_TOKENS,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    given = {
        "train_dataset": Dataset.from_list(ROWS),
        "processing_class": AutoTokenizer.from_pretrained(talker()),
    }
    trainer = GRPOTrainer(their_start(is_lora), [few_b, brevity], config, **given)
    trainer.current_gradient_accumulation_steps = 1
    model = trainer.model.train()
    if is_lora:  # only now, or TRL would keep this adapter as its reference
        set_peft_model_state_dict(model, adapter_of(first_adapter()))

    logged = read_metrics(tmp_path, "train")
    for (prompts, ids), row in zip(steps, logged, strict=True):
        trainer._generate_single_turn = lambda *_, ids=ids: (ids, None, None)
        rows = [next(each for each in ROWS if each["prompt"] == prompt) for prompt in prompts]
        trainer.compute_loss(model, trainer._generate_and_score_completions(rows)).backward()
        theirs = {name: values[-1] for name, values in trainer._metrics["train"].items()}
        wanted = {
            "grad_norm": update(model),
            "reward": theirs["reward"],
            "reward_few_b": theirs["rewards/few_b/mean"],
            "reward_brevity": theirs["rewards/brevity/mean"],
            "answer_tokens": theirs["completions/mean_length"],
            "cut_off": theirs["completions/clipped_ratio"],
            "loss": -theirs["reward"],
            "sampler_gap": 0,
        }
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, abs=1e-4, rel=1e-4)
        assert row["grad_norm"] > 0.01
    assert any(row["flat_groups"] for row in logged)
    assert_same_weights(tmp_path, model, is_lora)


def no_opinion(prompts, completion_ids):
    STEPS_SEEN.append((prompts, completion_ids))
    return [0] * len(prompts)


def log_probs(model, prompt, ids):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(ids)), ids]


def test_a_teacher(tmp_path):
    steps = our_steps(tmp_path, [no_opinion], {"reinforcement.teacher": teacher(), "seq_len": 26})
    student, theirs, tokenizer = (
        their_start(True),
        their_model(teacher()),
        AutoTokenizer.from_pretrained(talker()),
    )
    set_peft_model_state_dict(student, adapter_of(first_adapter()))
    for (chats, ids), row in zip(steps, read_metrics(tmp_path, "train"), strict=True):
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
        own, taught = (
            torch.cat([log_probs(model, *each) for each in zip(prompts, ids, strict=True)])
            for model in (student, theirs)
        )
        advantages = (taught - own).detach()
        (-advantages * own).mean().backward()
        kl = -advantages.mean().item()
        wanted = {"grad_norm": update(student), "teacher_kl": kl, "loss": kl, "entropy": -own.mean().item()}
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, abs=1e-4, rel=1e-4)
    assert_same_weights(tmp_path, student, is_lora=True)
