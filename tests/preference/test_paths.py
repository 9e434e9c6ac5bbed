"""Pairs on each way of running a model: the chunked head, other families, compiled, in fp16, quantised."""

import math
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch
import torch.nn.functional as F

from finetune.args import PreferenceArgs
from finetune.build.memory import MemoryModel
from finetune.data.packing import Packer
from finetune.engine.graphs import replays
from finetune.errors import UserError
from finetune.loss import CHUNK_LOGITS, target_log_probs
from finetune.model.formats.reader import read_args
from finetune.model.table import PatchedTable, logits_of
from finetune.tasks.inputs import open_inputs
from finetune.tasks.preference import OBJECTIVES, summed_metrics
from tests.build.test_speedups import compiled_path  # noqa: F401 (a fixture)
from tests.fallback.models import fallback_folder
from tests.preference.common import pair_args
from tests.test_utils import MODEL_PATH, assert_same_run, read_metrics, run_training
from tests.tiny_models import family_folder, their_model


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("learns", ["nothing", "rows", "all"])
def test_chunks_give_autograds_result_and_score_each_row_once(monkeypatch, learns, softcap):
    torch.manual_seed(0)
    hidden, table = torch.randn(23, 8, requires_grad=True), torch.randn(40, 8, requires_grad=learns == "all")
    rows = torch.randn(2, 8, requires_grad=True)
    head = PatchedTable(table, torch.tensor([3, 17]), rows) if learns == "rows" else table
    leaves = {"nothing": [hidden], "rows": [hidden, rows], "all": [hidden, table]}[learns]
    targets, weights = torch.arange(23), torch.randn(23)
    wanted = -F.cross_entropy(logits_of(hidden, head, softcap), targets, reduction="none")

    sizes = []
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 5 * 40)
    monkeypatch.setattr(
        "finetune.loss.logits_of",
        lambda x, head: sizes.append(len(x)) or logits_of(x, head),
    )
    got = target_log_probs(hidden, head, targets, softcap=softcap)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, weights) for each in (got, wanted)))
    assert max(sizes) == 5 and sum(sizes) == (46 if learns == "all" else 23)


def test_each_loss_that_the_settings_allow_is_defined():
    assert set(get_args(get_type_hints(PreferenceArgs)["loss"])) == {"", *OBJECTIVES}


def test_orpo_stays_finite_on_an_answer_that_is_certain():
    log_probs = torch.tensor([[0.0, -3.0], [-3.0, 0.0]], dtype=torch.float64, requires_grad=True)
    sums = summed_metrics(PreferenceArgs("orpo"), log_probs, log_probs, torch.ones(2, 2), torch.zeros(()))
    assert sums["loss"].isfinite() and torch.autograd.grad(sums["loss"], log_probs)[0].isfinite().all()


def assert_first_step_as_transformers(tmp_path, folder):
    settings = {"model_id_or_path": folder, "lora.enable": False, "no_ckpt": True, "no_eval": True}
    args = pair_args(tmp_path / "run", settings, max_steps=1, packs_per_step=1)
    run = run_training(args)
    model = their_model(folder)

    def log_prob(sample):
        tokens, trained = torch.tensor(sample.tokens.astype(int)), torch.tensor(sample.trained)
        logits = model(input_ids=tokens[None, :-1]).logits[0]
        return -F.cross_entropy(logits, tokens[1:], reduction="none")[trained[1:]].sum()

    (source,) = open_inputs(args).datasets.train
    pairs = [source.group(index) for _, index in next(Packer([source], args.seq_len, args.seed))]
    log_probs = torch.stack([log_prob(sample) for pair in pairs for sample in pair.samples]).view(-1, 2)
    gains = log_probs - log_probs.detach()
    F.logsigmoid(0.1 * (gains[:, 0] - gains[:, 1])).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()
    assert read_metrics(run, "loss") == pytest.approx([math.log(2)], abs=1e-6)
    got = read_metrics(run, "logps/chosen") + read_metrics(run, "logps/rejected")
    assert got == pytest.approx(log_probs.mean(0).tolist(), rel=1e-5)
    assert read_metrics(run, "grad_norm") == pytest.approx([norm], rel=1e-4)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe_text"])
def test_own_families(tmp_path, family):
    assert_first_step_as_transformers(tmp_path, family_folder(family))


@pytest.mark.parametrize("family", ["gemma2", "phi"])  # with the chunked head, and without
def test_families_that_transformers_runs(tmp_path, family):
    assert_first_step_as_transformers(tmp_path, fallback_folder(family))


def test_the_compiled_path_trains_as_the_plain_one(tmp_path, compiled_path):  # noqa: F811
    settings = {"preference.sft_weight": 0.5, "checkpoint": True, "optim.eps": 1e-4}
    compiled = run_training(pair_args(tmp_path / "compiled", settings, compile=True))
    assert_same_run(compiled, run_training(pair_args(tmp_path / "plain", settings)), tolerance=1e-3)
    assert compiled_path and None not in read_metrics(
        compiled, "wps"
    )  # nothing was compiled after the warm-up


@pytest.mark.parametrize("settings", [{"param_dtype": "float16"}, {"base_dtype": "float8"}])
def test_the_reference_is_rounded_as_the_model_is(tmp_path, settings):
    run = run_training(pair_args(tmp_path / "run", settings, max_steps=4, no_ckpt=True))
    losses = read_metrics(run, "eval_loss", "eval")
    assert read_metrics(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert losses[-1] < losses[0] - 0.01


def test_what_cannot_be_done_is_refused_or_explained(caplog):
    for key, value in (("parallel.cp_degree", 2), ("cuda_graphs", True)):
        with pytest.raises(UserError, match=f"`{key}` .*`preference.loss`"):
            pair_args("unused", {key: value})
    memory = MemoryModel(
        pair_args("unused"), read_args(Path(MODEL_PATH)), torch.bfloat16, "cuda", compiled=True
    )
    with caplog.at_level("INFO", "finetune"):
        assert not replays(memory, 2**36, torch.device("cuda"))
    assert "CUDA graphs are off, as a preference loss" in caplog.text
