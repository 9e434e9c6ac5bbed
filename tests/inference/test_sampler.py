"""The sampler and its cache, against transformers and against the training pass."""

import functools
import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from finetune.data.batches import build_batch
from finetune.data.types import Sample
from finetune.engine import graphs, kv_cache, sampler
from finetune.engine.own import OwnEngine
from finetune.engine.sampler import Sampling, answer_all, choose
from finetune.errors import UserError
from finetune.inference.saved import open_saved
from finetune.inference.session import load_engine
from finetune.run.resume import ResumePlan
from tests.language.test_replay import Rerunner, fails
from tests.test_utils import MODEL_PATH, tiny_args
from tests.tiny_models import FAMILIES, TOKENS, family_folder, their_logits, their_model
from train import open_task

IDS = TOKENS.tolist()
# Prompts that are equal, fork, end within another, fill their last page, and have one token.
PROMPTS = [IDS[:20], IDS[30:31], IDS[:6] + IDS[40:49], IDS[:6], IDS[:20], IDS[:70] + IDS[:3], IDS[:66]]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    for module in (kv_cache, sampler):
        monkeypatch.setattr(module, "PAGE", 4)


def engine_of(folder, dtype=torch.float32):
    return load_engine(open_saved(str(folder)).tuned_weights(), dtype)


@functools.cache
def tiny_engine():
    return engine_of(family_folder("qwen2"))


def assert_trains_alike(engine, prompts, answers, atol=1e-4):
    for answer in answers:
        prompt = prompts[answer.number]
        tokens = np.array(prompt + answer.ids)
        batch = build_batch([Sample(tokens, np.arange(len(tokens)) >= len(prompt))], False)
        with torch.no_grad():
            assert answer.log_probs == pytest.approx(engine.log_probs(batch).tolist(), abs=atol)


@pytest.fixture
def tokens_of_passes():
    """The number of tokens in each pass of the tiny engine."""
    counts = []
    with tiny_engine().model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0]))):
        yield counts


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_and_their_log_probs_match_transformers(family):
    engine = engine_of(family_folder(family))
    stops = [answer_all(engine, PROMPTS[:1], [], Sampling(4))[0].tokens[-1]]  # some answers leave early
    answers = answer_all(engine, PROMPTS, stops, Sampling(max_tokens=10, batch_size=4))
    model = their_model(family_folder(family))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = their_logits(model, torch.tensor(prompt + answer.ids[:-1]))[len(prompt) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert answer.ids == best.indices.tolist()
        assert answer.log_probs == pytest.approx(best.values.tolist(), abs=2e-4)
        assert (answer.finish, answer.stop) == (("length", None) if answer.tokens[9:] else ("stop", stops[0]))
    assert len({len(answer.tokens) for answer in answers}) > 1


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_of_prompts_give_the_training_passes_log_probs(monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(kv_cache, "POOL_READERS", (1, 2, 4))
    monkeypatch.setattr(sampler, "PREFILL_TOKENS", draw.choice([5, 500]))
    prompts = [IDS[:24]]
    for _ in range(9):
        prompts.append(draw.choice(prompts)[: draw.randint(1, 30)] + draw.sample(IDS, draw.randint(0, 9)))
    engine = tiny_engine()
    stops = range(0, engine.args.vocab_size, 7)
    sampling = Sampling(12, temperature=3, seed=seed, batch_size=[0, 1, 5, 9][seed], n=draw.randint(1, 3))
    answers = answer_all(engine, prompts, stops, sampling)
    assert [(each.number, each.sample) for each in answers] == list(np.ndindex(10, sampling.n))
    assert_trains_alike(engine, prompts, answers)


def test_16_bits_give_nearly_the_training_passes_log_probs():
    engine = engine_of(family_folder("qwen2"), torch.bfloat16)
    assert_trains_alike(engine, PROMPTS, answer_all(engine, PROMPTS, [], Sampling(4)), atol=0.2)


def test_a_prefix_is_computed_once_and_held_once(monkeypatch, tokens_of_passes):
    held, extend = [], kv_cache.KeyValueCache.extend
    monkeypatch.setattr(
        kv_cache.KeyValueCache,
        "extend",
        lambda cache, *a: held.append(cache.tokens_held) or extend(cache, *a),
    )
    prompts = [IDS[:40] + [first, 3, 4, 5, 6] for first in range(10, 16)]
    answer_all(tiny_engine(), prompts, [], Sampling(2, temperature=1, batch_size=8, n=4))
    assert tokens_of_passes == [40 + 2 * 5, 8, 2 * 5, 8, 2 * 5, 8]
    assert held == [40 + 2 * 4 + 8 * 4] * 3  # the prefix, a page for each prompt, and one for each answer


def test_a_finished_answer_gives_its_place_to_a_waiting_prompt(tokens_of_passes):
    def end_all_but_the_first_early(answer):
        if answer.number and len(answer.tokens) == 2:
            answer.finish = "stop"

    prompts = [[first, 5, 6] for first in range(10, 14)]
    answers = answer_all(tiny_engine(), prompts, [], Sampling(5, batch_size=2), end_all_but_the_first_early)
    assert [len(answer.tokens) for answer in answers] == [5, 2, 2, 2]
    assert tokens_of_passes == [6, 2, 3, 2, 3, 2, 1]


def test_the_batch_shrinks_to_the_free_memory(monkeypatch, tokens_of_passes):
    def largest_batch(free):
        tokens_of_passes.clear()
        monkeypatch.setattr(sampler, "memory_free", lambda _: free)
        answers = answer_all(tiny_engine(), [[first] for first in range(10, 30)], [], Sampling(3))
        assert all(len(answer.tokens) == 3 for answer in answers)
        return max(tokens_of_passes)

    assert largest_batch(0) == 1 < largest_batch(2e5) < largest_batch(4e5) < largest_batch(1e9) == 20


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_answers_that_outgrow_the_memory_are_set_aside_and_end_the_same(monkeypatch, family):
    engine = engine_of(family_folder(family))
    ask = functools.partial(answer_all, engine, PROMPTS[:4], [], Sampling(12, temperature=1, n=2))
    wanted = ask()
    monkeypatch.setattr(sampler, "GROWTH_TOKENS", 0)
    monkeypatch.setattr(sampler, "memory_free", lambda _: 3e5)
    rounds, passes = [], sampler._Lane.passes
    monkeypatch.setattr(sampler._Lane, "passes", lambda lane: rounds.append(lane.answers) or passes(lane))
    answers = ask()
    assert len(rounds) > 1 and [each.tokens for each in answers] == [each.tokens for each in wanted]
    assert_trains_alike(engine, PROMPTS, answers)


@pytest.mark.parametrize("top_p", [1, 0.8])
def test_draws_follow_the_distribution_of_transformers(monkeypatch, top_p):
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 2
    logits[0, [0, -1]] = -torch.inf
    wanted = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(1.5)(None, logits)).softmax(-1)[0]
    if top_p == 1:
        monkeypatch.setattr(torch.Tensor, "sort", None)
    draws = [i / 4000 for i in range(3999)] + [1 - 2**-53]
    tokens = choose(logits.expand(4000, -1), Sampling(temperature=1.5, top_p=top_p), draws)
    torch.testing.assert_close(tokens.bincount(minlength=30) / 4000, wanted, atol=1e-3, rtol=0)
    assert wanted[tokens].all()


def test_a_draw_depends_on_the_seed_and_not_on_the_batch():
    engine = engine_of(MODEL_PATH)

    def sample(**settings):
        answers = answer_all(engine, [[5, 6]] * 2, [], Sampling(6, 1.0, n=2, **settings))
        return [tuple(answer.tokens) for answer in answers]

    assert sample() == sample(batch_size=1) and len({*sample(), *sample(seed=1)}) == 8
    engine.model.norm.weight[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        sample()


@pytest.mark.parametrize("backend", ["own", "transformers"])
def test_a_model_in_training_is_sampled_with_its_adapter_apart_and_left_as_it_was(tmp_path, backend):
    args = tiny_args(
        tmp_path,
        {"lora.dropout": 0.5, "checkpoint": True, "backend": backend},
        model_id_or_path=family_folder("qwen2"),
    )
    with ExitStack() as stack:
        engine = open_task(args.checked_copy(), None, "", ResumePlan(), stack).engine
    model = engine.model
    for name, param in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.1)
    weights = {name: param.clone() for name, param in model.named_parameters()}
    methods = [vars(module).get("forward") for module in model.modules()]

    answers = answer_all(engine, PROMPTS[:3], [], Sampling(5, temperature=1, n=2))
    assert model.training and any(methods)
    assert methods == [vars(module).get("forward") for module in model.modules()]
    assert all(param.equal(weights[name]) for name, param in model.named_parameters())
    model.eval()
    assert_trains_alike(engine, PROMPTS, answers, atol=1e-4 if engine.dtype == torch.float32 else 0.2)


# --- CUDA graphs, on the CPU. A recording here is just the pass, run again on the fixed inputs.


def sample_replayed(monkeypatch):
    """Checks replayed answers against plain ones, and gives the share of steps that were replayed."""
    engine = engine_of(family_folder("qwen2"))
    ask = functools.partial(answer_all, engine, PROMPTS[:5], range(0, 999, 23), Sampling(24, 3, n=2))
    plain = ask()
    monkeypatch.setattr(graphs, "Recorder", Rerunner)
    monkeypatch.setattr(graphs, "STEPS_BEFORE_RECORDING", 1)
    monkeypatch.setattr(OwnEngine, "replays_decoding", True)
    answers = ask()
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain]
    assert_trains_alike(engine, PROMPTS, answers)
    return engine


def test_replayed_decoding_gives_the_same_answers(monkeypatch):
    launches = []
    monkeypatch.setattr(Rerunner, "record", lambda _, work: lambda: (launches.append(work), work()))
    assert sample_replayed(monkeypatch).may_replay
    assert 1 < len(set(launches)) < len(launches) / 2


@pytest.mark.parametrize(
    ("patched", "fault", "message"),
    [
        ((Rerunner, "record"), fails, "no capture"),
        ((Rerunner, "record"), lambda self, work: lambda: None, "not replayed"),
        ((torch, "_foreach_copy_"), lambda inputs, given: inputs[0].fill_(7), "not replayed"),
    ],
)
def test_a_wrong_recording_of_decoding_is_dropped(monkeypatch, caplog, patched, fault, message):
    monkeypatch.setattr(*patched, fault)
    assert not sample_replayed(monkeypatch).may_replay
    (warning,) = (line for line in caplog.messages if "CUDA graph" in line)
    assert message in warning
