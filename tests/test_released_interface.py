"""The names, arguments and defaults that the released commit's manual, notebook and examples use.

Anything may be added to them. `interface.json` holds what that commit said of itself.
"""

import inspect
import io
import json
import pickle
from contextlib import ExitStack
from functools import reduce
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import train
from finetune.__main__ import main
from finetune.args import LoraArgs, OptimArgs, TrainArgs
from finetune.commands.generate import generate
from finetune.data.args import DataArgs, InstructArgs
from finetune.loss import compute_loss_with_mask
from finetune.mixed_precision import downcast_mixed_precision, prepare_mixed_precision, upcast_mixed_precision
from finetune.run_dir import read_metrics
from finetune.wrapped_model import load_model
from tests import test_utils
from tests.test_utils import DATA_PATH, EVAL_DATA_PATH, MODEL_PATH, REPO, TINY_CONFIG, get_dataloader

EXPECTED = REPO / "tests/released/expected"
RELEASED = json.loads((EXPECTED / "interface.json").read_text())
# CHANGELOG.md lists these. A stored run holds its own values.
DEFAULTS = RELEASED["settings"] | {"seq_len": 0, "max_steps": None, "data.too_long": "stop"}
NEW_DEFAULTS = {"batch_size": 0, "max_tokens": None, "seed": None}  # of the commands' options
CHOICES = {
    "param_dtype": ["auto", "bfloat16", "float16", "float32"],
    "base_dtype": ["bfloat16", "float16", "float32", "float8", "nf4"],
    "checkpoint": ["auto", "offload", True, False],
    "compile": ["auto", True, False],
    "ckpt_freq": ["epoch", 5],
    "num_ckpt_keep": [None],
    "optim.name": ["adamw", "schedule_free"],
    "optim.schedule": ["one_cycle", "linear", "constant"],
    "data.on_error": ["stop", "skip"],
    "data.too_long": ["drop", "truncate", "stop"],
    "resume.load": ["all", "weights", "weights_and_schedule"],
    "parallel.reduce_dtype": ["float32", "bfloat16", "float16"],
}
LEADING_ARGUMENTS = [
    (train._train, ["args", "exit_stack"]),
    (TrainArgs.load, ["path"]),
    (generate, ["path"]),
    (read_metrics, ["run_dir", "kind"]),
    (load_model, ["folder", "lora", "checkpoint", "param_dtype"]),
    (compute_loss_with_mask, ["logits", "target", "target_mask"]),
    (prepare_mixed_precision, ["params", "param_dtype", "optim_dtype"]),
    (upcast_mixed_precision, ["params", "optim_dtype"]),
    (downcast_mixed_precision, ["params", "param_dtype"]),
    (test_utils.setup_mp_test_dist, ["rank", "world_size", "filename", "model_parallel", "seed"]),
    (test_utils.spawn_for_all_world_sizes, ["test_func", "world_sizes", "args", "deterministic"]),
]


def setting(args, dotted_key):
    return reduce(getattr, dotted_key.split("."), args)


def released_settings_of(args):
    return {key: setting(args, key) for key in RELEASED["settings"]}


def finetune(*words):
    with patch("sys.argv", ["finetune", *map(str, words)]):
        main()


def test_settings_keep_their_defaults():
    """A stored run that omits a setting means its default, so a new default would change that run."""
    assert released_settings_of(TrainArgs()) == DEFAULTS


@pytest.mark.parametrize("key", CHOICES)
def test_settings_keep_their_choices(tmp_path, key):
    config = tmp_path / "config.yaml"
    for choice in CHOICES[key]:
        config.write_text(f"resume.path: another-run\n{key}: {json.dumps(choice)}\n")
        assert setting(TrainArgs.load(config), key) == choice


@pytest.mark.parametrize("name", RELEASED["examples"])
def test_the_released_examples_mean_what_they_did(name):
    args = TrainArgs.load(EXPECTED / "examples" / name)
    assert released_settings_of(args) == DEFAULTS | RELEASED["examples"][name]


@pytest.mark.parametrize("name", RELEASED["options"])
def test_commands_keep_their_options_and_defaults(name):
    command = getattr(import_module(f"finetune.commands.{name}"), name)
    defaults = {key: parameter.default for key, parameter in inspect.signature(command).parameters.items()}
    released = {key: NEW_DEFAULTS.get(key, old) for key, old in RELEASED["options"][name].items()}
    assert {key: defaults[key] for key in released} == released


def test_functions_take_their_arguments_by_place_and_by_name():
    for function, names in LEADING_ARGUMENTS:
        signature = inspect.signature(function)
        by_place = signature.bind(*names)
        by_name = signature.bind(**{name: name for name in names})
        assert by_place.arguments == by_name.arguments, function.__name__


def test_the_manual_s_program_trains(tmp_path):
    args = TrainArgs.load(str(TINY_CONFIG))
    args.run_dir = str(tmp_path)
    args.optim.lr = 3e-4
    with ExitStack() as exit_stack:
        train._train(args, exit_stack)
    assert read_metrics(tmp_path, "train")[0]["lr"] == pytest.approx(3e-4)


def test_the_notebook_s_calls_train_read_and_generate(tmp_path, capsys):
    args = TrainArgs(
        model_id_or_path=MODEL_PATH,
        run_dir=str(tmp_path),
        data=DataArgs(instruct_data=DATA_PATH, eval_instruct_data=EVAL_DATA_PATH),
        seq_len=512,
        max_steps=2,
        eval_freq=1,
        optim=OptimArgs(lr=1e-3),
    )
    with ExitStack() as exit_stack:
        train._train(args, exit_stack)
    assert [row["step"] for row in read_metrics(tmp_path, "train") if row["loss"] > 0] == [1, 2]
    assert [row["step"] for row in read_metrics(tmp_path, "eval") if row["eval_loss"] > 0] == [0, 1, 2]

    generate(args.run_dir, system="Be brief.", prompt="Count 2 from 1.", compare=True, max_tokens=2)
    printed = capsys.readouterr().out
    assert "Base:" in printed
    assert "Tuned:" in printed


def test_pickled_settings_train_twice_in_one_process(tmp_path):
    instruct = InstructArgs(shuffle=False, dynamic_chunk_fn_call=False)
    for enable_lora, file in ((True, "lora.safetensors"), (False, "consolidated.safetensors")):
        args = TrainArgs(
            data=DataArgs(data="", instruct_data=DATA_PATH, instruct=instruct),
            model_id_or_path=MODEL_PATH,
            run_dir=str(tmp_path / f"lora-{enable_lora}"),
            seed=0,
            optim=OptimArgs(lr=0.01, weight_decay=0.1, pct_start=0.0),
            seq_len=128,
            max_steps=2,
            num_microbatches=1,
            lora=LoraArgs(enable=enable_lora),
            ckpt_only_lora=enable_lora,
            checkpoint=True,
            no_eval=False,
        )
        unpickled = pickle.loads(pickle.dumps(args))
        assert unpickled == args
        with ExitStack() as exit_stack:
            train._train(unpickled, exit_stack)
        assert Path(args.run_dir, "checkpoints/checkpoint_000002/consolidated", file).is_file()


def backward_on(model, batch):
    assert isinstance(batch.x, np.ndarray)
    assert isinstance(batch.sizes, list)
    device = next(model.parameters()).device
    x = torch.from_numpy(batch.x).to(device)
    y = torch.from_numpy(batch.y).to(device)
    y_mask = None if batch.y_mask is None else torch.from_numpy(batch.y_mask).to(device)
    logits = model(input_ids=x, seqlens=batch.sizes)
    assert logits.shape == (sum(batch.sizes), test_utils.TINY_PARAMS["vocab_size"])
    compute_loss_with_mask(logits, y, y_mask).backward()


@pytest.mark.parametrize("enable_lora", [False, True])
def test_a_loop_of_one_s_own_swaps_precision(enable_lora):
    lora = LoraArgs(enable=enable_lora)
    model = load_model(folder=Path(MODEL_PATH), lora=lora, checkpoint=True, param_dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    prepare_mixed_precision(model.parameters(), param_dtype=torch.bfloat16, optim_dtype=torch.float32)
    trained = [param for param in model.parameters() if param.requires_grad]
    frozen = [param for param in model.parameters() if not param.requires_grad]
    assert bool(frozen) == enable_lora
    assert not any(hasattr(param, "_mp_param") for param in frozen)

    batches = get_dataloader(seq_len=100)
    for _ in range(2):
        optimizer.zero_grad()
        backward_on(model, next(batches))
        backward_on(model, next(batches))

        upcast_mixed_precision(model.parameters(), optim_dtype=torch.float32)
        for param in trained:
            assert param.dtype == param.grad.dtype == torch.float32
            assert param._temp.dtype == torch.bfloat16
            assert torch.equal(param, param._mp_param)
        assert all(param.dtype == torch.bfloat16 for param in frozen)

        before = [param._mp_param.clone() for param in trained]
        optimizer.step()

        downcast_mixed_precision(model.parameters(), param_dtype=torch.bfloat16)
        for param, old_master in zip(trained, before, strict=True):
            assert param.dtype == param.grad.dtype == torch.bfloat16
            assert not torch.equal(param._mp_param, old_master)
            assert torch.equal(param, param._mp_param.bfloat16())


def test_the_readme_s_commands_run_with_their_flags(tmp_path, monkeypatch, capsys):
    run_dir = tmp_path / "run"
    finetune("check", TINY_CONFIG, "--run_dir", run_dir, "--dump", tmp_path / "samples.txt")
    assert (tmp_path / "samples.txt").read_text()

    finetune("train", TINY_CONFIG, "--run_dir", run_dir, "--optim.lr", "3e-4", "--chat_template", "chatml")
    assert read_metrics(run_dir, "train")[0]["lr"] == pytest.approx(3e-4)

    scores = tmp_path / "scores.json"
    finetune("eval", run_dir, "--generate", "--show", 1, "--limit", 2, "--max_tokens", 2, "--out", scores)
    assert json.loads(scores.read_text())["tuned"]["exact_answers"]["of"] == 2

    answers = tmp_path / "answers.jsonl"
    finetune("generate", run_dir, "--prompt", "Hello", "--compare", "--max_tokens", 2, "--out", answers)
    fields = {"line", "prompt", "answer", "tool_calls", "finish", "base"}
    assert json.loads(answers.read_text()).keys() >= fields

    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n/reset\n/exit\n"))
    finetune("chat", run_dir, "--system", "Be brief.", "--compare", "--max_tokens", 2)
    assert "Tuned:" in capsys.readouterr().out

    finetune("export", run_dir, tmp_path / "tuned", "--format", "hf")
    assert (tmp_path / "tuned/config.json").is_file()


@pytest.mark.parametrize(("options", "folds"), [([], 5), (["--folds", 2], 2)])
def test_cross_validation_keeps_its_option(tmp_path, options, folds):
    finetune("cv", TINY_CONFIG, "--run_dir", tmp_path, "--max_steps", 1, "--no_ckpt", "true", *options)
    assert len(json.loads((tmp_path / "cv.json").read_text())["folds"]) == folds
