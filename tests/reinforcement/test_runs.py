"""Whole runs with rewards or a teacher: what they learn, skip, save and refuse."""

import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import finetune
from finetune.args import TrainArgs
from finetune.build.memory import USABLE_SHARE, MemoryModel
from finetune.commands.generate import generate
from finetune.engine.training import TrainingEngine
from finetune.errors import Halted, UserError
from finetune.inference.teacher import Teacher
from finetune.model.formats.reader import read_args
from finetune.run.record import chosen_checkpoint, steps_on_disk
from finetune.run_dir import read_metrics
from finetune.tasks import reinforcement
from finetune.tasks.inputs import open_inputs
from finetune.tasks.reward_code import naming
from tests.reinforcement.common import (
    MAX_TOKENS,
    REWARD_FILE,
    ROOT,
    ROWS,
    SAMPLES,
    reward_args,
    talker,
    teacher,
    train_with,
    write_rows,
)
from tests.test_utils import (
    MODEL_PATH,
    assert_same_run,
    run_training,
    saved_weights,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
)
from tests.tiny_models import write_model
from tests.tiny_tokenizer import SPECIAL_TOKENS, write_tokenizer
from tests.vision.models import seeing_folder

TIMES = ("wps", "avg_wps", "eta_in_seconds", "allocated_mem", "peak_allocated_mem")
# Fails at one step for as long as a file is there, so that its code need not change.
FRAGILE = """
from pathlib import Path

def fragile(completions, is_flat, trainer_state):
    sign = Path(__file__).with_name("fails")
    if sign.exists() and trainer_state.global_step == int(sign.read_text()):
        raise RuntimeError("no service")
    return [trainer_state.global_step + each for each in has_few_b(completions, is_flat)]  # the last is best
"""


def logged(run):
    kinds = ("train", "eval", "answers")
    return [
        {key: row[key] for key in row if key not in TIMES}
        for kind in kinds
        for row in read_metrics(run, kind)
    ]


def assert_same_bits(run, reference):
    assert logged(run) == logged(reference)
    torch.testing.assert_close(saved_weights(run), saved_weights(reference), atol=0, rtol=0)


def test_it_learns_from_a_built_in_reward_and_keeps_the_best(tmp_path):
    settings = {"reinforcement.samples": 8, "optim.schedule": "constant", "eval_freq": 3, "num_ckpt_keep": 1}
    run = train_with("match", tmp_path, settings, max_steps=12)
    rewards = {row["step"]: row["eval_reward"] for row in read_metrics(run, "eval")}
    assert rewards.pop(0) < 0.4 and max(rewards.values()) > 0.8
    assert chosen_checkpoint(run / "checkpoints").name == f"checkpoint_{max(rewards, key=rewards.get):06d}"
    assert finetune.load(run).generate("?25") == ["a"]
    best, worst = read_metrics(run, "answers")[:2]
    assert (best["step"], best["answer"], best["reward"], worst["reward"]) == (1, "a", 1, 0)


@pytest.mark.parametrize("backend", ["own", "transformers"])
def test_it_trains_the_sampled_ids_and_computes_nothing_twice(tmp_path, backend):
    seen = []

    def by_length(prompts, completion_ids, is_flat, log_metric, log_extra):
        seen.extend(
            zip([each[0]["content"] for each in prompts], map(tuple, completion_ids), is_flat, strict=True)
        )
        log_metric("answers", len(prompts))
        log_extra("ids", completion_ids)
        return [0 if flat else sum(ids) for ids, flat in zip(completion_ids, is_flat, strict=True)]

    settings = {"reinforcement.prompts": 6, "reinforcement.samples": 8, "backend": backend}
    (row,) = read_metrics(
        train_with(by_length, tmp_path, settings, max_steps=1, no_eval=True, seq_len=1024), "train"
    )
    tokenizer = finetune.load(talker())._session.tokenizer
    inputs = [
        (*tokenizer.encode_prompt([{"role": "user", "content": text}]), *ids)
        for text, ids, flat in set(seen)
        if not flat
    ]
    prefixes = [tokens[:end] for tokens in inputs for end in range(1, len(tokens))]
    assert row["computed_tokens"] == len(set(prefixes) if backend == "own" else prefixes) < row["tokens"] / 2
    assert row["trained_tokens"] == sum(len(ids) for _, ids, _ in seen) and row["logged_answers"] == 48


def test_ids_that_their_text_would_not_give_back(tmp_path):
    """A random model splits words oddly, and samples its head's spare rows, which the teacher lacks."""
    seen = []

    def parity(completion_ids):
        seen.extend(token for ids in completion_ids for token in ids)
        return [ids[0] % 2 for ids in completion_ids]

    settings = {
        "model_id_or_path": write_model(tmp_path / "random", "qwen3"),
        "reinforcement.teacher": teacher(),
    }
    rows = read_metrics(train_with(parity, tmp_path / "run", settings, no_eval=True), "train")
    assert max(seen) >= read_args(teacher()).vocab_size
    assert all(abs(row["sampler_gap"]) < 1e-4 < row["grad_norm"] for row in rows)


def flat_from(step):
    def tiring(completion_ids, trainer_state):
        return [index if trainer_state.global_step < step else 1 for index in range(len(completion_ids))]

    return tiring


def test_flat_steps_change_no_weight_and_end_the_run(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(reinforcement, "MOST_FLAT_STEPS", 3)
    settings = {"optim.schedule": "constant", "optim.pct_start": 0}
    run = train_with(flat_from(1), tmp_path / "stalled", settings, max_steps=9)
    assert "The run ends at step 4. For 3 step(s)" in caplog.text and ": reward 1.0" in caplog.text
    assert steps_on_disk(run / "checkpoints") == [4] and read_metrics(run, "eval")[-1]["step"] == 4
    one_step = train_with(flat_from(1), tmp_path / "one", settings, max_steps=1)
    torch.testing.assert_close(saved_weights(run), saved_weights(one_step), atol=0, rtol=0)

    with pytest.raises(Halted, match=r"(?s)The run has learnt nothing. For 3 step.*' -> '.*reward 1.0"):
        train_with(flat_from(0), tmp_path / "hopeless", {"optim.name": "schedule_free"}, max_steps=9)


@pytest.mark.parametrize(("failing_step", "file"), [(1, "train"), (2, "eval"), (4, "eval")])
def test_a_failing_reward_saves_the_run_which_resumes_bit_for_bit(tmp_path, failing_step, file):
    """Schedule-free AdamW evaluates on other weights than it trains."""
    (tmp_path / "rewards.py").write_text(REWARD_FILE + FRAGILE)
    settings = {"reinforcement.rewards": [f"{tmp_path}/rewards.py:fragile"], "optim.name": "schedule_free"}
    settings |= {"max_steps": 4, "eval_freq": 2, "optim.lr": 2e-3}
    whole = run_training(reward_args(tmp_path / "whole", settings))

    args = reward_args(tmp_path / "run", settings)
    (tmp_path / "fails").write_text(str(failing_step))
    with pytest.raises(Halted, match=rf"`fragile` failed on \S+{file}.jsonl, line \d+: .*no service, from"):
        run_training(args)
    assert steps_on_disk(tmp_path / "run/checkpoints")[-1] == failing_step
    (tmp_path / "fails").unlink()
    run = run_training(args)
    assert_same_bits(run, whole)
    assert {chosen_checkpoint(each / "checkpoints").name for each in (run, whole)} == {"checkpoint_000004"}


def test_a_killed_run_resumes_bit_for_bit_and_notices_changes(tmp_path, caplog):
    file, taught_by = tmp_path / "rewards.py", shutil.copytree(teacher(), tmp_path / "teacher")
    file.write_text(REWARD_FILE)
    settings = {"reinforcement.rewards": [f"{file}:has_few_b"], "reinforcement.teacher": taught_by}
    settings |= {"ckpt_freq": 2, "eval_freq": 2, "max_steps": 6, "param_dtype": "bfloat16"}
    whole = run_training(reward_args(tmp_path / "whole", settings))
    run = shutil.copytree(whole, tmp_path / "run")
    for step in (4, 6):  # as a kill before these saves would leave it, with metrics past the checkpoint
        shutil.rmtree(run / f"checkpoints/checkpoint_{step:06d}")
    assert_same_bits(run_training(reward_args(run, settings)), whole)

    file.write_text(REWARD_FILE.replace("0.1", "0.2"))
    shutil.copy(talker() / "model.safetensors", taught_by)
    shutil.copy(talker() / "config.json", taught_by)
    with pytest.raises(UserError, match="the code of the rewards changed; the teacher changed"):
        run_training(reward_args(run, settings, max_steps=7))
    run_training(reward_args(run, settings | {"resume.strict": False}, max_steps=7))
    assert "forgets its best" in caplog.text and read_metrics(run, "train")[-1]["epoch"] == 7 * 3 / 12


@pytest.mark.parametrize("base_dtype", ["", "float8", "nf4"])
def test_16_bits_and_quantised_models_keep_their_base_weights(tmp_path, base_dtype):
    frozen = []

    def backward(engine, *given, original=TrainingEngine.backward):
        params = [param for param in engine.model.parameters() if not param.requires_grad]
        frozen.append(b"".join(param.detach().view(torch.uint8).numpy().tobytes() for param in params))
        return original(engine, *given)

    wide = talker("wide", hidden_size=64, intermediate_size=64)
    settings = {
        "reinforcement.teacher": wide,
        "reinforcement.teacher_dtype": base_dtype,
        "reinforcement.beta": 0.1,
    }
    settings |= {
        "model_id_or_path": wide,
        "base_dtype": base_dtype,
        "param_dtype": "bfloat16" if base_dtype else "float16",
    }
    with patch.object(TrainingEngine, "backward", backward):
        rows = read_metrics(run_training(reward_args(tmp_path, settings, no_eval=True)), "train")
    assert len(frozen) >= 3 and len(set(frozen)) == 1
    # At first the student, its reference and the teacher are one model, if all are quantised alike.
    assert rows[0]["teacher_kl"] == pytest.approx(rows[0]["kl"], abs=1e-6) and abs(rows[0]["kl"]) < 0.02
    assert all(abs(row["sampler_gap"]) < 0.05 for row in rows) and rows[-1]["grad_norm"] > 0


def on_two_ranks(rank, world_size, filename, _, runs, failing_run):
    def fails_on_one_rank(prompts, trainer_state):
        return [index / (rank == 0 or trainer_state.global_step == 0) for index in range(len(prompts))]

    setup_mp_test_dist(rank, world_size, filename)
    for args in runs:
        run_training(args)
    with (
        naming(fails_on_one_rank) as names,
        pytest.raises(Halted, match="line 4: it raised ZeroDivisionError"),
    ):
        rewarded = replace(runs[0].reinforcement, rewards=names)
        run_training(replace(runs[0], run_dir=str(failing_run), reinforcement=rewarded, no_eval=True))
    assert steps_on_disk(failing_run / "checkpoints") == [1]


@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path):
    """Of a step's two prompts, none, one or both have a signal, so that ranks are idle in every way."""
    layouts = {
        "replicas": {"parallel.dp_degree": 2},
        "sharded in full": {"lora.enable": False, "optim.lr": 1e-3},
        "sharded, with a KL": {"reinforcement.beta": 0.3, "reinforcement.prompts": 1},
        "split, with a teacher": {"parallel.tp_degree": 2, "reinforcement.teacher": teacher()},
        "transformers": {"backend": "transformers", "reinforcement.beta": 0.3, "reinforcement.prompts": 3},
    }
    mostly_flat = [row | {"is_flat": number not in (0, 1, 2, 6)} for number, row in enumerate(ROWS[:8])]
    common = {"data.instruct_data": write_rows(tmp_path / "rows.jsonl", mostly_flat), "max_steps": 4}
    common |= {"data.instruct.shuffle": False, "reinforcement.prompts": 2, "optim.eps": 1e-4}
    runs = [reward_args(tmp_path / name, common | layout) for name, layout in layouts.items()]
    spawn_for_all_world_sizes(on_two_ranks, [2], [runs, tmp_path / "failing"])
    for name, layout in layouts.items():
        alone = {key: value for key, value in layout.items() if not key.startswith("parallel.")}
        reference = run_training(reward_args(tmp_path / f"{name}, alone", common | alone))
        assert_same_run(tmp_path / name, reference)
        assert all(abs(row["sampler_gap"]) < 1e-4 for row in read_metrics(tmp_path / name, "train"))
    assert {row["flat_groups"] for row in read_metrics(tmp_path / "replicas", "train")} == {0, 0.5, 1}


def test_a_teacher_teaches_from_prompts_alone_and_by_text(tmp_path):
    prompts = [{"prompt": row["prompt"]} for row in ROWS]
    options = {"model": talker(), "optim": {"lr": 1e-2}, "max_steps": 12, "no_eval": True}
    assert finetune.load(teacher()).generate("?25") == ["bb"] != finetune.load(talker()).generate("?25")
    sampling = {"max_tokens": MAX_TOKENS, "samples": 8, "teacher": teacher()}
    taught = finetune.fit(prompts, reinforcement=sampling, run_dir=tmp_path / "a", **options)
    assert taught.generate("?25") == ["bb"]

    # By text, the student may have other tokens.
    student = write_tokenizer(write_model(tmp_path / "other", "qwen3"), ["<extra>", *SPECIAL_TOKENS])
    generate(
        str(teacher()), prompts=write_rows(tmp_path / "in.jsonl", prompts), out=str(tmp_path / "out.jsonl")
    )
    options |= {"model": student, "max_steps": 25}
    assert finetune.fit(tmp_path / "out.jsonl", run_dir=tmp_path / "b", **options).generate("?25") == ["bb"]


def test_teachers_that_are_refused_before_any_weights_load(tmp_path):
    def teacher_with(name, **changes):
        folder = shutil.copytree(teacher(), tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
        return write_tokenizer(folder, **changes)

    others = teacher_with("others", special_tokens=["<pad>", *SPECIAL_TOKENS[1:]])
    stopping = teacher_with("stopping", eos_token="<|endoftext|>", chat_template="{{ messages[0].content }}")
    refusals = {
        others: "has other tokens: its id 0 is '<pad>'.*finetune generate TEACHER",
        stopping: r"ends a reply with <\|endoftext\|> and the student with <\|im_end\|>.*finetune generate",
        tmp_path / "gone": "`reinforcement.teacher` cannot be used",
    }
    for folder, message in refusals.items():
        with pytest.raises(UserError, match=message):
            run_training(reward_args(tmp_path / "run", {"reinforcement.teacher": folder}))

    padded = shutil.copytree(teacher(), tmp_path / "padded")
    spec = json.loads((padded / "tokenizer.json").read_text())
    spec["added_tokens"].append(
        spec["added_tokens"][0] | {"id": len(spec["model"]["vocab"]), "content": "<|PAD_TOKEN|>"}
    )
    (padded / "tokenizer.json").write_text(json.dumps(spec))
    run_training(reward_args(tmp_path / "run", {"reinforcement.teacher": padded}, max_steps=1, no_eval=True))


def test_a_teacher_with_another_system_prompt_is_warned_of(tmp_path, caplog):
    tuned = run_training(tiny_args(tmp_path / "tuned", {"data.system": "Count."}, max_steps=1, no_eval=True))
    args = reward_args(tmp_path / "run", {"reinforcement.teacher": tuned})
    weights = load_file(f"{MODEL_PATH}/consolidated.safetensors")
    assert Teacher(args, open_inputs(args)).nbytes == sum(tensor.nbytes for tensor in weights.values())
    assert "was tuned with `data.system` 'Count.'" in caplog.text


def test_settings_that_are_refused():
    on = {"reinforcement.rewards": "match"}
    refusals = [
        ({"reinforcement.samples": 4}, "needs `reinforcement.rewards` or"),
        (on | {"reinforcement.samples": 1}, "must be at least 2"),
        (on | {"reinforcement.weights": "1,2"}, "a number for each reward"),
        (on | {"reinforcement.teacher_dtype": "nf4"}, "needs `reinforcement.teacher`"),
        (on | {"reinforcement.beta": 0.1, "lora.enable": False}, "needs LoRA"),
        (on | {"lora.dropout": 0.1}, "the one that sampled"),
        (on | {"packs_per_step": 4}, "`reinforcement.prompts`"),
        (on | {"preference.loss": "dpo"}, "Keep one"),
        ({"num_generations": 4}, "Use `reinforcement.samples`"),
        ({"reinforcement.temperature": 0.7}, "at temperature 1"),
        ({"reinforcement.top_p": 0.8}, "at temperature 1"),
    ]
    for settings, message in refusals:
        with pytest.raises(UserError, match=message):
            TrainArgs.load(None, settings)


def test_the_memory_plan_counts_the_cache():
    args = reward_args(ROOT / "unused", {"reinforcement.prompts": 1000, "reinforcement.max_tokens": 100})
    memory = MemoryModel(args, read_args(talker()), torch.float32, "cpu", compiled=False)
    layers, heads, width = 2, 2, 16
    cache = 1000 * (28 + SAMPLES * 100) * 2 * layers * heads * width * 4
    plan, line = memory.choose(available=2 * cache)
    assert cache < memory.peak(plan) < 1.01 * cache and f"a cache of up to {cache / 2**30:.2f} GiB." in line
    tight, line = memory.choose(available=cache / USABLE_SHARE / 2)
    assert tight == plan and "so is done in parts" in line


def test_prompts_with_images_for_a_reward_and_a_teacher(tmp_path):
    seen = []

    def parity(prompts, completion_ids, images, width):
        seen.append(prompts[-1])
        assert [[image.width for image in own] for own in images] == [
            [each] if each else [] for each in width
        ]
        return [ids[0] % 2 for ids in completion_ids]

    rows = [{"prompt": [{"role": "user", "content": "No picture"}], "width": 0}]
    for width in (8, 12):
        Image.effect_noise((width, 8), 80).save(tmp_path / f"{width}.png")
        rows.append(
            {"prompt": [{"role": "user", "content": "What?"}], "image": f"{width}.png", "width": width}
        )
    model = seeing_folder("smolvlm")
    settings = {
        "data.instruct_data": write_rows(tmp_path / "rows.jsonl", rows),
        "data.instruct.shuffle": False,
    }
    settings |= {"model_id_or_path": model, "reinforcement.teacher": model, "no_eval": True, "seq_len": 256}
    first, second = read_metrics(train_with(parity, tmp_path / "run", settings, max_steps=2), "train")
    assert seen[0] == [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    # The teacher is the student as it starts, so it agrees only if it sees the same pictures.
    assert abs(first["teacher_kl"]) < 1e-5 < abs(second["teacher_kl"]) and abs(second["sampler_gap"]) < 1e-4
