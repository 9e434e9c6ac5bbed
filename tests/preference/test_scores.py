"""A preference run's figures in `finetune eval`, the report and early stopping."""

import json
import shutil

import pytest

from finetune.errors import UserError
from finetune.monitoring.report import page
from finetune.run_dir import read_metrics
from tests.fallback.models import fallback_folder
from tests.family_tokenizers import write_family_model
from tests.inference.test_generate import finetune
from tests.inference.test_scores import read_csv
from tests.preference.common import counting_pairs, pair_args, write_pairs
from tests.preference.test_reference import starting_from, supervised, unbroken
from tests.test_utils import EVAL_DATA_PATH, last_checkpoint, run_training
from tests.tiny_chats import TOOLS, calls, reply, result, user


def scores(tmp_path, *argv):
    out = tmp_path / "scores.json"
    out.unlink(missing_ok=True)
    finetune("eval", *argv, "--param_dtype", "float32", "--out", out)
    return json.loads(out.read_text())


def assert_as_logged(got, row):
    means = {
        f"eval_{name}": value["share"] if isinstance(value, dict) else value for name, value in got.items()
    }
    assert means | {"step": row["step"]} == pytest.approx(row, abs=1e-4)


@pytest.mark.parametrize("start", ["base", "adapter", "full weights"])
def test_eval_measures_from_the_runs_own_reference(tmp_path, start):
    run = unbroken(start)
    got = scores(tmp_path, run)
    logged = read_metrics(run, "eval")
    assert_as_logged(got["tuned"], logged[-1])
    assert got["reference"] == start and (got["base"]["rewards/margins"] == 0) == (start == "base")
    if start == "base":
        assert_as_logged(got["base"], logged[0])
        assert scores(tmp_path, run, "--compare", "false")["tuned"] == got["tuned"]


@pytest.mark.parametrize("loss", ["orpo", "ipo"])
def test_a_moved_checkpoint_and_an_export_keep_their_loss(tmp_path, loss):
    more = {"model_id_or_path": fallback_folder("granite")} if loss == "ipo" else {}
    args = pair_args(tmp_path / "run", {"preference.loss": loss, "preference.beta": 0.7} | more, max_steps=1)
    run = run_training(args)
    moved = shutil.copytree(last_checkpoint(run), tmp_path / "moved")
    got = scores(tmp_path, moved, "--data", args.data.eval_instruct_data)
    assert_as_logged(got["tuned"], read_metrics(run, "eval")[-1])
    finetune("export", run, tmp_path / "adapter", "--format", "peft")
    exported = scores(tmp_path, tmp_path / "adapter", "--data", args.data.eval_instruct_data)
    assert_as_logged(exported["tuned"], read_metrics(run, "eval")[-1])
    as_chats = scores(tmp_path, moved, "--data", EVAL_DATA_PATH, "--preference.loss", "")
    assert as_chats["tuned"]["perplexity"] > 1


def test_a_runs_answer_columns_do_not_hinder_scoring_the_other_kind_of_rows(tmp_path):
    table = write_pairs(tmp_path / "rows.jsonl", [{"q": f"{n}?", "good": "a", "bad": "b"} for n in range(4)])
    common = {"data.instruct_data": table, "data.eval_instruct_data": "", "data.columns.prompt": "q"}
    sides = {"data.columns.chosen": "good", "data.columns.rejected": "bad"}
    on_pairs = pair_args(tmp_path / "pairs", common | sides, max_steps=1)
    run_training(on_pairs)
    got = scores(tmp_path, on_pairs.run_dir, "--data", EVAL_DATA_PATH, "--preference.loss", "")
    assert got["tuned"]["perplexity"] > 1
    with pytest.raises(UserError, match="own eval rows, which are pairs. Name others with --data"):
        scores(tmp_path, on_pairs.run_dir, "--preference.loss", "")

    answers = {"data.columns.completion": "good", "preference.loss": ""}
    run = run_training(pair_args(tmp_path / "answers", common | answers, max_steps=1))
    pairs = write_pairs(tmp_path / "new.jsonl", counting_pairs(3, seed=7))
    got = scores(tmp_path, run, "--data", pairs, "--preference.loss", "dpo")
    assert got["tuned"]["rewards/accuracies"]["of"] == 3


def test_a_second_stage_is_named_in_the_card(tmp_path):
    settings = starting_from("adapter") | {"data.eval_fraction": 0.3}
    run = run_training(pair_args(tmp_path / "run", settings, max_steps=1))
    finetune("export", run, tmp_path / "out", "--format", "peft")
    card = (tmp_path / "out/README.md").read_text()
    assert "from the weights of an earlier run" in card and str(settings["resume.path"]) not in card


def test_a_table_of_answers_has_each_pairs_own_columns_and_trained_pairs_are_counted(tmp_path):
    rows = [{"id": n, "prompt": f"{n}?", "chosen": "a" * (n + 1), "rejected": "b"} for n in range(12)]
    files = {"data.instruct_data": write_pairs(tmp_path / "rows.jsonl", rows), "data.eval_instruct_data": ""}
    run = run_training(pair_args(tmp_path / "run", files | {"data.eval_fraction": 0.4}, max_steps=1))
    finetune("eval", run, "--max_tokens", 1, "--out", tmp_path / "answers.csv")
    written = read_csv(tmp_path / "answers.csv")
    assert len(written) > 1 and all(row["prompt"] == f"{row['id']}?" for row in written)
    assert scores(tmp_path, run, "--data", files["data.instruct_data"])["left_out"] == 12 - len(written)


def test_every_chosen_reply_is_asked_for_where_the_template_splits_a_pair(tmp_path):
    turns = [calls("call00001"), result("call00001", "wet"), reply("Rain.")]
    row = {"prompt": [user("Rain?")], "chosen": turns, "rejected": [reply("No.")], "tools": TOOLS}
    model = write_family_model(tmp_path / "model", "qwen3")
    options = ["--preference.loss", "simpo", "--max_tokens", 1]
    got = scores(tmp_path, model, "--data", write_pairs(tmp_path / "pair.jsonl", [row]), *options)
    assert (got["tuned"]["right_calls"]["of"], got["tuned"]["exact_answers"]["of"]) == (1, 1)


def test_a_merged_export_takes_its_base_as_the_reference_without_comparing(tmp_path):
    args = pair_args(tmp_path / "run", max_steps=1)
    finetune("export", run_training(args), tmp_path / "merged")
    options = ["--data", args.data.eval_instruct_data, "--base", args.model_id_or_path, "--compare", "false"]
    assert_as_logged(
        scores(tmp_path, tmp_path / "merged", *options)["tuned"], read_metrics(args.run_dir, "eval")[-1]
    )


def test_new_pairs_need_the_full_weights_that_a_run_started_from(tmp_path):
    run, pairs = unbroken("full weights"), write_pairs(tmp_path / "new.jsonl", counting_pairs(3, seed=7))
    with pytest.raises(UserError, match="did not score these pairs.*--base"):
        scores(tmp_path, run, "--data", pairs)
    got = scores(tmp_path, run, "--base", last_checkpoint(supervised(False)) / "consolidated")
    assert_as_logged(got["tuned"], read_metrics(run, "eval")[-1])


def test_the_console_and_the_report_show_the_ranking(tmp_path, capsys, caplog):
    settings = {"early_stopping.patience": 1, "early_stopping.min_delta": 9, "eval_freq": 1, "max_steps": 5}
    run = run_training(pair_args(tmp_path / "run", settings))
    *_, best, last = read_metrics(run, "eval")
    assert last["step"] == 2
    assert (
        f"margin {last['eval_rewards/margins']:.3f}, {last['eval_rewards/accuracies']:.0%} ranked"
        in caplog.text
    )

    scores(tmp_path, run)
    counted = f"{round(9 * best['eval_rewards/accuracies'])}/9"
    for text in (capsys.readouterr().out, page([run])):
        assert counted in text.partition("Ranked rightly")[2] and "Chosen is likelier" in text
    assert "Eval: margin" in page([run]) and "Margin" not in page([supervised(True)])
