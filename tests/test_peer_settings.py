"""Other trainers' keys are answered with ours, and all mistakes are reported together."""

import re

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from finetune import config_peers
from finetune.config import load_config
from finetune.config_errors import setting_types
from finetune.errors import UserError


def refusal(tmp_path, text, **flags):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError) as caught:
        load_config(tmp_path / "run.yaml", flags)
    return str(caught.value)


def advised(message):
    """The settings that the message says to write."""
    sentences = " ".join(re.findall(r"Write (`.*?`)\.", message))
    return dict(re.findall(r"`(?:--)?([\w.]+):? (.*?)`", sentences))


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ("learning_rate: 2e-4\nnum_train_epochs: 3", {"optim.lr": "2e-4", "epochs": "3"}),
        ("lora_alpha: 32\nlora_r: 16", {"lora.scaling": "2", "lora.rank": "16"}),
        ("lora: {rank: 8, alpha: 4}", {"lora.scaling": "0.5"}),
        ("model: {lora_rank: 64, lora_alpha: 16}", {"lora.rank": "64", "lora.scaling": "0.25"}),
        ("lora_parameters: {scale: 20, rank: 2}", {"lora.scaling": "20", "lora.rank": "2"}),
        ("lora_parameters: {keys: [self_attn.q_proj]}", {"lora.target_modules": "[q_proj]"}),
        (
            "model: {lora_attn_modules: [output_proj], apply_lora_to_mlp: True}",
            {"lora.target_modules": "[o_proj,gate_proj,up_proj,down_proj]"},
        ),
        ("optimizer: {lr: 3e-4, weight_decay: 0}", {"optim.lr": "3e-4", "optim.weight_decay": "0"}),
        ("load_in_4bit: true\nbf16: True\nfp16: false", {"base_dtype": "nf4", "param_dtype": "bfloat16"}),
        ("warmup_steps: 10\nmax_steps: 200", {"optim.pct_start": "0.05"}),
        ("adapter:\nprofiler: {output_dir: x}\nsource: {path: x, name: y}", {"lora.enable": "false"}),
        ("warmup_steps: 0.1", {"optim.pct_start": "0.1"}),
        ("max_grad_norm: 0", {"max_norm": "1e9"}),
        ("adam_beta2: 0.99", {"optim.betas": "[0.9,0.99]"}),
        ("data: my/rows\noptim: adamw_torch", {"data.instruct_data": "my/rows", "optim.name": "adamw"}),
        ("use_gradient_checkpointing: unsloth", {"checkpoint": "offload"}),
        ("lora_model_dir: old", {"resume.path": "old", "resume.load": "weights"}),
    ],
)
def test_a_peer_s_key_is_answered_with_settings_that_load(tmp_path, text, ours):
    assert advised(refusal(tmp_path, text)) == ours
    load_config(None, ours)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_the_advised_scaling_is_peft_s(tmp_path, use_rslora):
    config = LoraConfig(r=4, lora_alpha=24, use_rslora=use_rslora, target_modules=["0"])
    layer = inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(8, 8)))[0]
    message = refusal(tmp_path, f"r: 4\nuse_rslora: {use_rslora}", lora_alpha="24")
    assert "command line: `lora_alpha` is not a setting. Write `--lora.scaling " in message
    assert float(advised(message)["lora.scaling"]) == layer.scaling["default"]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("packing: true", "always packed"),
        ("save_total_limit: 0", "all are kept"),
        ("eval_steps: 0.1", "It counts steps"),
        ("lora_target: all", "by default"),
        ("optim: adamw_8bit", "no match here. There is `optim.name: adamw`"),
        ("save_steps: 0.1", "`ckpt_freq: ...`"),
        ("val_size: 500", "share of the rows"),
        ("per_device_train_batch_size: 8", "counts packs"),
        ("wandb_project:", "Remove it"),
        ("eval_delay: 5", "is not a setting. See docs/settings.md"),
        ("optim.lr: 1e-4,3e-4", "`finetune sweep`"),
    ],
)
def test_a_key_without_a_twin_says_why(tmp_path, text, answer):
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


def test_the_tables_name_real_settings_and_values():
    assert {key for key in config_peers.RENAMED if "columns" not in key} <= setting_types().keys()
    for lines in config_peers.SPELT_OTHERWISE.values():
        for line in lines.values():
            key, value = line.split(": ")
            assert key in setting_types()
            load_config(None, {} if value == "..." else {key: value})
