"""`finetune export`, checked in transformers and PEFT."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)

from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from finetune.model.args import ModelError
from finetune.model.formats.hf import config_from_args
from finetune.model.formats.reader import read_args
from tests.data.test_support import write
from tests.data.test_tokenize_mistral import write_mistral
from tests.inference.test_generate import RUNS, TOOL, finetune, trained, tuned_in_peft, user
from tests.language.test_exports import write_native_twin
from tests.model.test_model import our_logits
from tests.test_utils import last_checkpoint, run_training, tiny_args, write_native_model
from tests.tiny_models import FAMILIES, SHAPE, family_folder, their_logits, their_model
from tests.tiny_tokenizer import write_tokenizer


def assert_same(logits, wanted):
    torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_comes_back_the_same_in_shards(tmp_path, family):
    source, out = family_folder(family), tmp_path / "out"
    finetune("export", source, out, "--shard_gb", 1e-4)
    assert read_args(out) == read_args(source)
    assert their_logits(their_model(out)).equal(their_logits(their_model(source)))
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    assert index == {key: name for name, tensors in shards.items() for key in tensors}
    # So a tied head is left out. Fused experts are written stacked, however they were stored.
    differing = index.keys() ^ load_file(source / "model.safetensors").keys()
    assert all(".experts." in key and read_args(source).own_blocks for key in differing)
    for tensors in shards.values():
        assert len(tensors) == 1 or sum(tensor.nbytes for tensor in tensors.values()) <= 1e5


def test_a_config_that_would_describe_another_model_is_refused():
    with pytest.raises(ModelError, match="windows"):
        config_from_args(replace(read_args(family_folder("mixtral")), windows=(4, None, 4)))


@pytest.mark.parametrize("kind", ["lora", "experts"])
def test_merged_model_and_adapter_match_peft(tmp_path, kind):
    wanted = their_logits(tuned_in_peft(kind))
    finetune("export", trained(kind), tmp_path / "hf")
    finetune("export", trained(kind), tmp_path / "peft", "--format", "peft")
    merged = their_model(tmp_path / "hf")
    assert_same(their_logits(merged), wanted)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == (kind == "lora")
    assert_same(their_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")), wanted)


def test_a_full_run_in_bfloat16(tmp_path):
    finetune("export", trained("full"), tmp_path / "exact")
    wanted = our_logits(last_checkpoint(trained("full")) / "consolidated")
    assert_same(their_logits(their_model(tmp_path / "exact")), wanted)
    finetune("export", trained("full"), tmp_path / "half", "--dtype", "bfloat16")
    exact, half = (load_file(tmp_path / name / "model.safetensors") for name in ("exact", "half"))
    torch.testing.assert_close(
        half, {key: tensor.bfloat16() for key, tensor in exact.items()}, atol=0, rtol=0
    )
    assert AutoConfig.from_pretrained(tmp_path / "half").dtype == torch.bfloat16


def test_an_adapter_that_peft_wrote(tmp_path):
    config = LoraConfig(r=2, lora_alpha=7, target_modules=["k_proj", "up_proj"])
    model = get_peft_model(their_model(family_folder("llama")), config)
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        param.data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "adapter")
    finetune("export", tmp_path / "adapter", tmp_path / "out")
    assert_same(their_logits(their_model(tmp_path / "out")), their_logits(model))


def test_the_trained_template_and_its_stop_tokens(tmp_path):
    base = shutil.copytree(family_folder("qwen3"), tmp_path / "base")
    finetune("export", trained("lora"), tmp_path / "out", "--base", base)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = theirs.apply_chat_template([user("Hi")], tools=[TOOL], add_generation_prompt=True)["input_ids"]
    assert prompt == load_tokenizer(base, "chatml").encode_prompt([user("Hi")], [TOOL])

    # A model that ends documents with one token and replies with another.
    config = json.loads((base / "tokenizer_config.json").read_text()) | {"eos_token": "<|endoftext|>"}
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    (base / "generation_config.json").unlink()
    finetune("export", base, tmp_path / "two")
    assert GenerationConfig.from_pretrained(tmp_path / "two").eos_token_id == [2, 0]
    assert AutoTokenizer.from_pretrained(tmp_path / "two").eos_token == "<|im_end|>"


def test_an_exported_adapter_knows_its_base(tmp_path, caplog):
    base = shutil.copytree(family_folder("qwen3"), tmp_path / "base")
    finetune("export", trained("lora"), tmp_path / "first", "--format", "peft", "--base", base)
    finetune("export", tmp_path / "first", tmp_path / "adapter", "--format", "peft")
    ask = ["--prompt", "Hi", "--max_tokens", 1]
    finetune("generate", tmp_path / "adapter", *ask)
    settings = RUNS["lora"][1] | {"model_id_or_path": str(base), "resume.path": str(tmp_path / "adapter")}
    settings["resume.load"] = "weights"
    run_training(tiny_args(tmp_path / "same", settings, max_steps=1, no_eval=True))

    weights = load_file(base / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] + 1}, base / "other")
    (base / "other").replace(base / "model.safetensors")
    for command, *rest in (["generate", *ask], ["export", tmp_path / "merged"]):
        with pytest.raises(UserError, match="is not the model that"):
            finetune(command, tmp_path / "adapter", *rest)
    with pytest.raises(UserError, match="base weights changed"):
        run_training(tiny_args(tmp_path / "other", settings))
    finetune("export", tmp_path / "adapter", tmp_path / "rebased", "--format", "peft", "--base", base)
    assert "as --base names it" in caplog.text
    finetune("generate", tmp_path / "rebased", *ask)

    label = json.loads((tmp_path / "rebased/finetune.json").read_text())
    (tmp_path / "rebased/finetune.json").write_text(json.dumps(label | {"base": "abc"}))
    with pytest.raises(UserError, match="finetune.json is damaged"):
        finetune("generate", tmp_path / "rebased", *ask)


@pytest.mark.parametrize(
    ("answer", "formats"),
    [("{kind}", ["hf", "peft", "mistral"]), ('{{"n": {n}}}', ["hf"]), ("Row {n} is {kind}.", [])],
)
def test_labels_and_json_are_decoded_greedily(tmp_path, answer, formats):
    base = shutil.copytree(family_folder("smollm2"), tmp_path / "base")
    sampling = {"do_sample": True, "temperature": 2.0, "top_k": 20, "repetition_penalty": 1.5}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    rows = [{"prompt": str(n), "completion": answer.format(n=n, kind="ab"[n % 2])} for n in range(8)]
    settings = {"data.instruct_data": write(tmp_path / "rows.jsonl", rows), "no_eval": True, "max_steps": 1}
    run = run_training(tiny_args(tmp_path / "run", settings, model_id_or_path=base))
    for format in formats or ["hf"]:
        finetune("export", run, tmp_path / format, "--format", format)
        config = GenerationConfig.from_pretrained(tmp_path / format)
        found = {key: getattr(config, key) for key in sampling}
        assert found == (
            dict.fromkeys(sampling) | {"do_sample": False, "temperature": 0} if formats else sampling
        )
        assert 2 in config.eos_token_id
        config.save_pretrained(tmp_path / "saved again")


def test_a_vision_model_that_transformers_runs_keeps_its_processor(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("llava", text_config=SHAPE | {"model_type": "llama"}, vision_config=tower)
    base = tmp_path / "base"
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    write_tokenizer(base)
    write(base / "processor_config.json", '{"processor_class": "LlavaProcessor", "patch_size": 4}')
    write(base / "preprocessor_config.json", '{"image_processor_type": "CLIPImageProcessor", "crop_size": 8}')
    settings = {"model_id_or_path": str(base), "ckpt_only_lora": False, "no_eval": True, "max_steps": 1}
    run = run_training(tiny_args(tmp_path / "run", settings))
    finetune("export", run, tmp_path / "peft", "--format", "peft")
    finetune("export", run, tmp_path / "hf")
    shutil.rmtree(base)
    finetune("export", run, tmp_path / "alone")
    for name in ("peft", "hf", "alone"):
        processor = AutoProcessor.from_pretrained(tmp_path / name)
        assert (processor.patch_size, processor.image_processor.crop_size["height"]) == (4, 8)


def test_mistral_format_equals_an_independent_conversion(tmp_path):
    wanted = write_native_twin(family_folder("mixtral"), tmp_path / "twin", {})
    finetune("export", family_folder("mixtral"), tmp_path / "out", "--format", "mistral")
    torch.testing.assert_close(load_file(tmp_path / "out/consolidated.safetensors"), wanted, atol=0, rtol=0)
    assert read_args(tmp_path / "out") == read_args(family_folder("mixtral"))
    assert "lean_finetune" not in (tmp_path / "out/params.json").read_text()


def test_a_native_model_with_mistrals_tokenizer_in_transformers(tmp_path):
    native = write_native_model(tmp_path / "native", vocab_size=356)
    for path in native.glob("tokenizer*"):
        path.unlink()
    write_mistral(native, "v13")
    finetune("export", native, tmp_path / "out")
    assert_same(their_logits(their_model(tmp_path / "out")), our_logits(native))
    prompt = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template([user("Hi")])["input_ids"]
    assert prompt == load_tokenizer(native).encode_prompt([user("Hi")])
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.bos_token_id, generation.eos_token_id) == (1, [2])


def test_a_refusal_leaves_nothing_and_overwrites_nothing(tmp_path):
    large = write_native_model(tmp_path / "large")
    tensors = load_file(large / "consolidated.safetensors")
    save_file(tensors | {"norm.weight": tensors["norm.weight"] * 1e6}, large / "consolidated.safetensors")
    before = {path: path.read_bytes() for path in large.iterdir()}
    out = tmp_path / "out"
    for argv, message in [
        ([trained("full"), out, "--format", "peft"], "no adapter"),
        ([trained("lora"), out, "--format", "mistral"], "cannot hold this model's .*qk_norm"),
        ([family_folder("llama"), out, "--format", "mistral"], "rope"),
        ([large, out, "--format", "onnx"], "hf or peft or mistral"),
        ([large, out, "--dtype", "float16"], "norm.weight is not finite"),
        ([large, large], "already exists"),
        ([large, large / "params.json"], "already exists"),
    ]:
        with pytest.raises(UserError, match=message):
            finetune("export", *argv)
    assert list(tmp_path.iterdir()) == [large]
    assert {path: path.read_bytes() for path in large.iterdir()} == before
