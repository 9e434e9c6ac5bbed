"""Spread over ranks and pipeline stages, `generate` and `eval` give what one process gives."""

import json

import pytest
import torch

from finetune.commands.cli import run_command
from finetune.commands.eval import eval
from finetune.commands.generate import generate
from finetune.inference.saved import open_saved
from finetune.inference.session import load_engine
from tests.test_utils import setup_mp_test_dist, spawn_for_all_world_sizes


def run_commands(rank, world_size, filename, filename_rpc, commands, model):
    setup_mp_test_dist(rank, world_size, filename)
    for name, *argv in commands:
        run_command({"generate": generate, "eval": eval}[name], name, list(map(str, argv)))
    engine = load_engine(open_saved(model).tuned_weights(), torch.float32, 2)
    held = {".".join(name.split(".")[:2]) for name, p in engine.model.named_parameters() if not p.is_meta}
    stages = [{"tok_embeddings.weight", "layers.0"}, {"layers.1", "layers.2", "norm.weight", "output.weight"}]
    assert held == stages[rank % 2]


def commands(tmp_path, trained, label, stages):
    common = ["--param_dtype", "float32", "--max_tokens", 6, "--batch_size", 3, "--pp_degree", stages]
    prompts = ["--prompts", tmp_path / "prompts.txt", "--out", tmp_path / f"{label}.jsonl"]
    prompts += ["--temperature", 1, "--seed", 0, "--stop", "e"]
    scoring = ["--kind", "labels", "--limit", 3, "--out", tmp_path / f"{label}.json"]
    return [
        ["generate", trained("lora"), *prompts, *common],  # a tied head
        ["eval", trained("full"), *scoring, *common],  # windows, and layers without rotation
        [
            "eval",
            trained("lora"),
            "--base_dtype",
            "float8",
            *scoring[:-1],
            tmp_path / f"{label}-8.json",
            *common,
        ],
    ]


def roughly(text):
    """JSON whose confidences may differ by rounding."""
    return json.loads(text, parse_float=lambda number: pytest.approx(float(number), rel=1e-3))


@pytest.mark.slow
def test_ranks_and_stages_change_no_result(tmp_path):
    from tests.inference.test_generate import (  # here, so that no rank imports transformers
        finetune,
        read_lines,
        trained,
    )

    (tmp_path / "prompts.txt").write_text("".join(f"Count {'1' * n}.\n" for n in range(9)))
    for argv in commands(tmp_path, trained, "alone", 1):
        finetune(*argv)
    spread = [*commands(tmp_path, trained, "spread", 1), *commands(tmp_path, trained, "staged", 2)]
    spawn_for_all_world_sizes(run_commands, [4], [spread, str(trained("experts"))], timeout=120)

    assert len({row["answer"] for row in read_lines(tmp_path / "alone.jsonl")}) == 9
    for label in ("spread", "staged"):
        assert read_lines(tmp_path / f"{label}.jsonl") == list(
            map(roughly, (tmp_path / "alone.jsonl").read_bytes().splitlines())
        )
        for ending in (".json", "-8.json"):
            got, wanted = (
                json.loads((tmp_path / f"{name}{ending}").read_text()) for name in (label, "alone")
            )
            assert got["replies"] == roughly(json.dumps(wanted["replies"]))
            assert got["majority_baseline"] == wanted["majority_baseline"]
            for model in ("base", "tuned"):
                assert got[model]["labels"] == wanted[model]["labels"]
                assert got[model]["loss"] == pytest.approx(wanted[model]["loss"], abs=1e-5)
