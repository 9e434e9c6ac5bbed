"""Sampling between replayed passes with signed weights, on a card: `pytest -m gpu`."""

import pytest

from finetune.run_dir import read_metrics
from tests.reinforcement.common import talker, teacher, train_with


def flat_at_the_third_step(completions, trainer_state):
    is_flat = trainer_state.global_step == 2
    return [float(is_flat or completion[0]["content"] == "a") for completion in completions]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_learns_on_the_fastest_path(tmp_path, dtype):
    settings = {"model_id_or_path": talker("wide", hidden_size=64, intermediate_size=64), "lora.rank": 16}
    settings |= {"param_dtype": dtype, "compile": True, "cuda_graphs": True, "seq_len": 256}
    settings |= {"reinforcement.samples": 8, "optim.schedule": "constant", "optim.lr": 2e-3, "max_steps": 16}
    run = train_with(flat_at_the_third_step, tmp_path / "rewarded", settings)
    rows, (before, after) = read_metrics(run, "train"), read_metrics(run, "eval")
    assert rows[2]["grad_norm"] == 0 and all(abs(row["sampler_gap"]) < 0.05 for row in rows)
    assert before["eval_reward"] < 0.4 < 0.7 < after["eval_reward"]

    settings |= {"reinforcement.teacher": teacher(), "reinforcement.beta": 0.05}
    before, after = read_metrics(train_with([], tmp_path / "taught", settings), "eval")
    assert after["eval_teacher_kl"] < before["eval_teacher_kl"] / 2
