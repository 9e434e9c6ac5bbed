"""Wraps a transformers model, built without its weights."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from ..args import FALLBACK, MAX_LAYERS, ModelArgs, ModelError, refuse_fields, require_count
from ..attention import SAFE_KERNELS
from ..formats.hf import ABOUT_THE_FILES, not_causal
from ..lora import LoRALinear, is_projection

PREFIX = "model."  # our tensor names are transformers' names with this prefix
# Config keys that can name code on the Hub, which transformers would fetch and run.
NAMES_CODE = ("auto_map", "attn_implementation", "experts_implementation")

# --- Which class of transformers runs a config.json. Only transformers' own classes are ever used.


def describe(fields: dict[str, Any]) -> ModelArgs:
    handed_on = {key: value for key, value in _without_code(fields).items() if key not in ABOUT_THE_FILES}
    config_json = json.dumps(handed_on, sort_keys=True)
    _require_built_in(fields)
    require_count("num_hidden_layers", fields.get("num_hidden_layers") or 1, MAX_LAYERS)
    try:
        config = config_of(config_json)
        text = config.get_text_config(decoder=True)
    except Exception as error:  # transformers' config classes raise many kinds of error
        raise ModelError(f"transformers refuses it: {' '.join(str(error).split()):.300}") from error
    _require_causal(config)
    refuse_fields(vars(text), {"output_router_logits": False})  # true would add the load-balancing loss

    n_layers = require_count("num_hidden_layers", getattr(text, "num_hidden_layers", 1), MAX_LAYERS)
    return ModelArgs(
        family=FALLBACK,
        dim=getattr(text, "hidden_size", None) or 1,
        # Placeholders: these sizes are read only for models that we run without transformers.
        n_heads=1,
        n_kv_heads=1,
        head_dim=2,
        hidden_dim=1,
        norm_eps=0,
        n_layers=n_layers,
        windows=(None,) * n_layers,
        vocab_size=getattr(text, "vocab_size", 0),
        max_positions=_max_positions(text),
        config_json=config_json,
        own_blocks=True,
        # Gemma 2 and 3 overflow fp16, and nothing in a config says which other models do.
        fits_float16=False,
    )


def _without_code(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    kept = (key for key in fields if not any(part in key for part in NAMES_CODE))
    return {key: _without_code(fields[key]) for key in kept}


def _require_built_in(fields: dict[str, Any]) -> None:
    name = fields.get("model_type")
    is_known = isinstance(name, str) and name in transformers.CONFIG_MAPPING
    has_classes = all(hasattr(transformers, kind) for kind in fields.get("architectures") or [])
    if fields.get("auto_map") and not (is_known and has_classes):
        raise ModelError(
            f"`model_type: {name!r:.80}` needs the code in the model's repository, which is never run. "
            "Use a release of the model that transformers has built in"
        )
    if not is_known:
        raise ModelError(
            f"`model_type: {name!r:.80}` is unknown here and to transformers {transformers.__version__}. "
            "If the model is newer, upgrade transformers"
        )


def _require_causal(config: Any) -> None:
    name = config.model_type
    kind = class_name(config)
    is_encoder = name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not kind or config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        raise not_causal(name)
    for architecture in config.architectures or []:
        if architecture != kind and hasattr(transformers, architecture):
            raise not_causal(architecture)


def _max_positions(text: Any) -> int | None:
    count = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return count if isinstance(count, int) and count > 0 else None


def config_of(config_json: str) -> Any:
    def special_float(fields: dict[str, Any]) -> Any:  # transformers writes infinity as {"__float__": ...}
        return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields

    fields = json.loads(config_json, object_hook=special_float)
    name = fields["model_type"]
    if name == "mistral" and "layer_types" in fields:  # transformers' loader makes the same switch
        name = fields["model_type"] = "ministral"
        fields["architectures"] = None
    return transformers.CONFIG_MAPPING[name].from_dict(fields)


def class_name(config: Any) -> str:
    """The class to build. A vision model is built whole, so exports and adapters fit the published class."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, "")
    with_images = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type, "")
    return with_images if with_images in (config.architectures or []) else causal or with_images


def position_limit(args: ModelArgs) -> int | None:
    """The longest input that the model can run. None with RoPE, which has no position table to outgrow."""
    text = config_of(args.config_json).get_text_config(decoder=True)
    return None if getattr(text, "rope_parameters", None) else args.max_positions


# --- The transformers model, built without its weights, and the parts of it that training needs to know.


class AdaptedLinear(LoRALinear):
    """Exposes `weight` and `bias`, as transformers often asks a projection for its dtype or device."""

    @property
    def weight(self) -> Any:
        return self.base.weight

    @property
    def bias(self) -> Any:
        return self.base.bias


class Network(nn.Module):
    """Parameters start on the meta device. Buffers, such as rotary tables, are real."""

    adapter_class = AdaptedLinear
    uses_config_noise = (
        True  # whether training applies the dropout and router noise set in the model's config
    )

    def __init__(self, args: ModelArgs, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.args = args
        self.model: Any = _build(config_of(args.config_json), dtype)
        self.transposed = self._replace_conv1d()
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and self.stays_fp32(name, dtype):
                tensor.data = tensor.data.float()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.uses_config_noise)
        self.training = mode
        for module in self.modules():
            if isinstance(module, LoRALinear):
                module.train(mode)
        return self

    def _replace_conv1d(self) -> set[str]:
        """Swaps GPT-2's `Conv1D`, a transposed linear layer, for nn.Linear. Returns the weights' names."""
        found = {name: module for name, module in self.named_modules() if isinstance(module, Conv1D)}
        for name, module in found.items():
            self.set_submodule(name, nn.Linear(module.nx, module.nf, device="meta", dtype=module.bias.dtype))
        return {f"{name}.weight" for name in found}

    def stays_fp32(self, name: str, dtype: torch.dtype) -> bool:
        """Whether transformers keeps a tensor in fp32 among weights of `dtype`, as it does some routers."""
        patterns = list(self.model._keep_in_fp32_modules_strict or [])
        if dtype == torch.float16:
            patterns += self.model._keep_in_fp32_modules or []
        return any(re.search(pattern.replace("*", ".*"), name.removeprefix(PREFIX)) for pattern in patterns)

    @property
    def decoder(self) -> nn.Module:
        """The whole model if it is text-only. Otherwise its text decoder, without head or other towers."""
        config = self.model.config
        return self.model if config.get_text_config(decoder=True) is config else self.model.get_decoder()

    @property
    def blocks(self) -> nn.ModuleList:
        lists = [module for module in self.decoder.modules() if isinstance(module, nn.ModuleList)]
        return max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=nn.ModuleList())

    def freeze_towers(self) -> None:
        """Freezes the parts for images or sound."""
        text = {*self.decoder.parameters(), *self.model.get_output_embeddings().parameters()}
        for param in self.parameters():
            param.requires_grad_(param.requires_grad and param in text)

    def tied_names(self) -> dict[str, str]:
        """Maps each alias of a tied parameter to the name that `named_parameters` gives it."""
        first_names = {param: name for name, param in self.named_parameters()}
        every = self.named_parameters(remove_duplicate=False)
        return {name: first_names[param] for name, param in every if name != first_names[param]}

    def projections(self) -> dict[str, nn.Module]:
        """The blocks' linear layers on which a LoRA adapter is sure to act as its merged weight would."""
        in_blocks = set(self.blocks.modules())
        uses = Counter(param for _, param in self.named_parameters(remove_duplicate=False))
        found: dict[str, nn.Module] = {}
        for name, module in self.named_modules():
            is_linear = type(module) is nn.Linear or type(module).__name__ == "FalconLinear"
            if not (is_linear and module in in_blocks and is_projection(name, module)):
                continue
            owner, _, part = name.rpartition(".")
            # A state-space layer's kernels read its inner weights directly, and would skip an adapter.
            is_state_space = all(hasattr(self.get_submodule(owner), key) for key in ("A_log", "D"))
            is_bypassed = is_state_space and part != "in_proj"
            is_routed = re.search(r"\.experts\.\w*\d", name)  # an expert may get no token, so no gradient
            is_special = uses[module.weight] > 1 or self.stays_fp32(f"{name}.weight", torch.float16)
            if not (is_bypassed or is_routed or is_special):
                found[name] = module
        return found

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        places: Tensor,
        head: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The logits at `places`, which index the flattened (rows, width) `tokens`.

        Without `positions`, each row is one sample. With `head`, returns `head(final hidden states at
        places, output matrix)` instead, and the model itself computes logits for only one token per row.
        """
        given = {"input_ids": tokens, "use_cache": False, "return_dict": True}
        if positions is not None:
            given["position_ids"] = positions
        if head is None:
            with sdpa_kernel(SAFE_KERNELS):
                return self.model(**given).logits.flatten(0, 1)[places]

        states = []

        def take_states(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0])
            return inputs[0][:, :1].detach()

        output = self.model.get_output_embeddings()
        with output.register_forward_pre_hook(take_states), sdpa_kernel(SAFE_KERNELS):
            self.model(**given)
        return head(states[0].flatten(0, 1)[places], output.weight)


def _build(config: Any, dtype: torch.dtype) -> nn.Module:
    kind = getattr(transformers, class_name(config))
    # The fused attention kernel would silently leave a softcap out.
    is_capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    try:
        with _parameters_on_meta():
            return kind._from_config(config, dtype=dtype, attn_implementation="eager" if is_capped else None)
    except Exception as error:  # transformers' model classes raise many kinds of error
        reason = " ".join(str(error).split())
        raise ModelError(f"transformers cannot build this {kind.__name__}: {reason:.300}") from error


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, param: nn.Parameter) -> Any:
        return param if param.is_meta else nn.Parameter(param.to("meta"), param.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
