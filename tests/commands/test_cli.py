"""From the words of a command line to a command's arguments."""

import inspect
from functools import wraps

import pytest

from finetune.commands.chat import chat
from finetune.commands.check import check
from finetune.commands.cli import run_command
from finetune.commands.eval import eval
from finetune.commands.export import export
from finetune.commands.generate import generate
from train import train


def arguments_of(command, words):
    """What the command would be called with, by name. It does not run."""
    given = {}

    @wraps(command)
    def record(*args, **kwargs):
        given.update(inspect.signature(command).bind(*args, **kwargs).arguments)

    run_command(record, command.__name__, words.split())
    return given


@pytest.mark.parametrize(
    ("command", "words", "wanted"),
    [
        (chat, "run --base=old --base-dtype nf4", {"base": "old", "base_dtype": "nf4"}),
        (export, "run out --base old --format peft", {"base": "old", "format": "peft"}),
        (export, "--out new --path run", {"path": "run", "out": "new"}),
        (check, "run.yaml --dump samples.jsonl --gpu_gib 24", {"dump": "samples.jsonl", "gpu_gib": 24.0}),
        (eval, "--compare run --generate", {"path": "run", "compare": True, "generate": True}),
        (eval, "run --compare False --limit None", {"compare": False, "limit": None}),
        (generate, "run --max-tokens 1e3 --raw=yes", {"max_tokens": 1000, "raw": True}),
        (generate, "run --seed 1234567890123456789", {"seed": 1234567890123456789}),
        (generate, "007 --prompt 007 --system=--a=b", {"path": "007", "prompt": "007", "system": "--a=b"}),
        (train, "run.yaml --no-eval --seed -1", {"overrides": {"no_eval": "true", "seed": "-1"}}),
        (train, "--config run.yaml --optim.lr=3e-4", {"overrides": {"optim.lr": "3e-4"}}),
    ],
)
def test_every_spelling(command, words, wanted):
    given = arguments_of(command, words)
    assert {name: given[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        (export, "run out --fromat hf", "Did you mean `format`"),
        (export, "run out --format onnx", "must be hf or peft or mistral"),
        (export, "run out stray", "too many positional arguments"),
        (check, "run.yaml samples.jsonl", "too many positional arguments"),
        (export, "run -v", "-v is not an option"),
        (export, "run", "missing a required argument"),
        (chat, "run --base old --base older", "--base is given twice"),
        (generate, "run --prompt --raw", "--prompt needs a value"),
        (generate, "run --max_tokens 2.5", "`--max_tokens` must be a whole number"),
    ],
)
def test_a_bad_flag_is_refused_before_the_command_starts(command, words, message):
    @wraps(command)
    def never(*args, **kwargs):
        pytest.fail("the command ran")

    with pytest.raises(SystemExit, match=message):
        run_command(never, command.__name__, words.split())


@pytest.mark.parametrize("command", [chat, eval, generate])
def test_an_unknown_setting_is_refused_before_the_model_is_opened(tmp_path, command):
    with pytest.raises(SystemExit, match="--max_token is not an option.*Did you mean `max_tokens`"):
        run_command(command, command.__name__, [str(tmp_path / "absent"), "--max_token", "5"])


def test_a_mistake_in_a_file_is_shown_with_its_name_and_line(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 1\nseq_len: 2.7\n")
    with pytest.raises(SystemExit, match="run.yaml, line 2: `seq_len` must be a whole number"):
        run_command(train, "train", [str(tmp_path / "run.yaml")])
