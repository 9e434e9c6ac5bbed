"""Tiny random models of families that only transformers runs."""

import functools
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.test_utils import MODEL_PATH
from tests.tiny_models import SHAPE
from tests.tiny_tokenizer import write_tokenizer

IDS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 2}
GPT2 = IDS | {"vocab_size": 320, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 96}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 24}
CONFIGS = {
    "granite": SHAPE
    | {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5, "head_dim": 8},
    "olmo3": SHAPE | {"sliding_window": 11, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
    "lfm2": SHAPE | {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8},
    "nemotron_h": SHAPE
    | MAMBA
    | EXPERTS
    | {"num_hidden_layers": 4, "layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "gpt2": GPT2 | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": SHAPE | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.1, "sliding_window": 11},
    "phi": SHAPE,  # its head has a bias
}
# Not among those that every test runs.
OTHERS = {"glm4_moe": SHAPE | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}}


def write_model(folder, family, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **(CONFIGS | OTHERS)[family] | changes)
    )
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.normal_(mean=float(name.endswith("weight") and tensor.dim() == 1), std=0.15)
    model.save_pretrained(folder)
    return write_tokenizer(folder)


@functools.cache
def fallback_folder(family):
    return write_model(Path(MODEL_PATH).parent / f"fallback-{family}", family)
