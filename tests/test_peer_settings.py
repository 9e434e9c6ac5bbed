"""Other trainers' keys are answered with ours, and all mistakes are reported together."""

import re

import pytest

from finetune.args import TrainArgs
from finetune.config import setting_types
from finetune.errors import UserError
from finetune.other_trainers import RENAMED


def refusal(tmp_path, text, **flags):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError) as caught:
        TrainArgs.load(tmp_path / "run.yaml", flags)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("learning_rate: 2e-4", "Use `optim.lr`."),
        ("optimizer: {weight_decay: 0}", "Use `optim.weight_decay`."),
        ("optim: adamw_torch", "Use `optim.name`."),
        ("model: {lora_alpha: 16}", "Use `lora.scaling`. It is alpha / rank"),
        ("load_in_4bit: true", "Use `base_dtype`."),
        ("per_device_train_batch_size: 8", "counts packs"),
        ("packing: true", "always packed"),
        ("eval_delay: 5", "is not a setting. See docs/settings.md"),
    ],
)
def test_a_peer_s_key_is_answered_with_ours_or_with_why_there_is_none(tmp_path, text, answer):
    assert answer in refusal(tmp_path, text)


def test_every_mistake_is_reported_in_the_order_of_its_line(tmp_path):
    text = (
        "seq_len: -1\nhub_token: s3cret\nlora:\n  rank: -1\n  dropuot: 0\neval_freq: often\n"
        "early_stopping: {patience: 2}\nbase_model: https://me:s3cret@127.0.0.1/m\n"
    )
    message = refusal(tmp_path, text, max_length="64")
    assert re.findall(r"line ?(\d*): `(.*?)`", message) == [
        ("1", "seq_len"),
        ("2", "hub_token"),
        ("4", "lora.rank"),
        ("5", "lora.dropuot"),
        ("6", "eval_freq"),  # and not `patience`, which lacks it only for that reason
        ("8", "base_model"),
        ("", "max_length"),
    ]
    assert message.startswith("7 settings") and "s3cret" not in message


def test_the_tables_name_real_settings():
    assert {key for key in RENAMED if "columns" not in key} <= setting_types(TrainArgs).keys()
