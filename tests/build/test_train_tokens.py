"""A base model that has never seen its stop token is taught it, or refused."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from finetune.args import LoraArgs
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from finetune.wrapped_model import load_model
from tests.test_utils import MODEL_PATH, last_checkpoint, run_training, tiny_args, write_chats
from tests.tiny_models import their_model, write_model


def forget_the_stop_token(folder):
    """Its row of the head becomes that of two unused tokens."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"][1:3] = tensors["lm_head.weight"][0]
    save_file(tensors, folder / "model.safetensors")


def test_an_untrained_stop_token_is_learnt(tmp_path):
    folder = write_model(tmp_path / "base", "qwen2")
    settings = {"data.instruct_data": write_chats(tmp_path / "pair.jsonl", [("Hi", "Yo")]), "no_eval": True}
    settings |= {"model_id_or_path": folder, "seq_len": 16, "max_steps": 1}

    def trained_tokens(name, more):
        run = run_training(tiny_args(tmp_path / name, settings | more))
        return json.loads((run / "run.json").read_text())["settings"]["lora.train_tokens"]

    assert trained_tokens("healthy", {}) == []
    forget_the_stop_token(folder)
    assert trained_tokens("old", {"data.version": 1}) == []
    for steps in (39, 40):  # the second resumes
        assert trained_tokens("taught", {"max_steps": steps}) == ["<|im_end|>"]
    starts = [tmp_path / "taught", tmp_path / "old", last_checkpoint(tmp_path / "old") / "peft"]
    for number, start in enumerate(starts):
        assert trained_tokens(str(number), {"resume.path": start, "resume.load": "weights"}) == ["<|im_end|>"]

    adapter = last_checkpoint(tmp_path / "taught") / "peft"
    tokenizer = load_tokenizer(adapter)
    prompt = torch.tensor([tokenizer.encode_prompt([{"role": "user", "content": "Hi"}])])
    model = PeftModel.from_pretrained(their_model(folder), adapter)
    answer = model.generate(input_ids=prompt, max_new_tokens=6)[0, prompt.size(1) :]
    assert tokenizer.decode(answer.tolist()) == "Yo<|im_end|>"

    with pytest.raises(UserError, match="`lora.enable` cannot teach .* would never stop"):
        trained_tokens("refused", {"backend": "transformers"})
    assert trained_tokens("full", {"backend": "transformers", "lora.enable": False}) == []


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("train_tokens", ["two words"], "not one token"), ("target_modules", ["qproj"], "`q_proj`")],
)
def test_unknown_names_are_refused(tmp_path, key, value, message):
    with pytest.raises(UserError, match=message):
        run_training(tiny_args(tmp_path, {f"lora.{key}": value}))


def test_load_model_looks_the_tokens_up_by_itself():
    model = load_model(MODEL_PATH, LoraArgs(train_tokens=["<|im_end|>", 9]), False, torch.float32)
    assert torch.equal(model.output.trained_rows, model.output.base.weight[[2, 9]])
