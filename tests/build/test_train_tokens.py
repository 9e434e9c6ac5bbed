"""A base model that has never seen its stop token is warned about, and can be taught it."""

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


def test_an_untrained_stop_token_is_noticed_and_learnt(tmp_path, caplog):
    folder = write_model(tmp_path / "base", "qwen2")
    settings = {"data.instruct_data": write_chats(tmp_path / "pair.jsonl", [("Hi", "Yo")]), "no_eval": True}
    settings |= {"model_id_or_path": folder, "seq_len": 16}
    run_training(tiny_args(tmp_path / "healthy", settings, max_steps=1))
    assert "looks untrained" not in caplog.text

    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].index_copy(
        0, torch.tensor([0, 1, 2]), tensors["lm_head.weight"][0].expand(3, -1)
    )
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")

    def answer(name, **more):
        run = run_training(tiny_args(tmp_path / name, settings | more, max_steps=40))
        tokenizer = load_tokenizer(last_checkpoint(run) / "peft")
        prompt = torch.tensor([tokenizer.encode_prompt([{"role": "user", "content": "Hi"}])])
        model = PeftModel.from_pretrained(their_model(folder), last_checkpoint(run) / "peft")
        return tokenizer.decode(
            model.generate(input_ids=prompt, max_new_tokens=6)[0, prompt.size(1) :].tolist()
        )

    assert answer("frozen") != "Yo<|im_end|>"
    assert 'set `lora.train_tokens: ["<|im_end|>"]`' in caplog.text
    caplog.clear()
    assert answer("taught", **{"lora.train_tokens": ["<|im_end|>"]}) == "Yo<|im_end|>"
    assert "looks untrained" not in caplog.text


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
