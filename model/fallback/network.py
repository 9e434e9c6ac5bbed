"""A model of transformers, built without its weights, and the parts of it that training needs to know."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers.pytorch_utils import Conv1D

from model.args import ModelArgs, ModelError
from model.attention import SAFE_KERNELS
from model.fallback.config import class_name, config_of
from model.lora import LoRALinear, is_projection

PREFIX = "model."  # our name for a tensor is transformers' with this before it


class Network(nn.Module):
    """Parameters start on the meta device. Buffers, such as rotary tables, are real."""

    has_own_noise = True  # whether training has the dropout and router noise that its config asks for

    def __init__(self, args: ModelArgs, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.args = args
        self.model: Any = _build(config_of(args.config_json), dtype)
        self.transposed = self._replace_conv1d()
        for name, tensor in self.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and self.stays_fp32(name, dtype):
                tensor.data = tensor.data.float()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.has_own_noise)
        self.training = mode
        for module in self.modules():
            if isinstance(module, LoRALinear):
                module.train(mode)
        return self

    def _replace_conv1d(self) -> set[str]:
        """GPT-2's `Conv1D` is a linear layer that stores its weight transposed. Gives those weights."""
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
        """All but the head, and any towers for images or sound."""
        config = self.model.config
        return self.model if config.get_text_config(decoder=True) is config else self.model.get_decoder()

    @property
    def blocks(self) -> nn.ModuleList:
        lists = [module for module in self.decoder.modules() if isinstance(module, nn.ModuleList)]
        return max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=nn.ModuleList())

    def tied_names(self) -> dict[str, str]:
        """From each further name of a parameter to the one that `named_parameters` gives it."""
        first_names = {param: name for name, param in self.named_parameters()}
        every = self.named_parameters(remove_duplicate=False)
        return {name: first_names[param] for name, param in every if name != first_names[param]}

    def projections(self) -> dict[str, nn.Module]:
        """The blocks' matrices on which an adapter is sure to act as its merged weight would."""
        in_blocks = set(self.blocks.modules())
        uses = Counter(param for _, param in self.named_parameters(remove_duplicate=False))
        found: dict[str, nn.Module] = {}
        for name, module in self.named_modules():
            is_linear = type(module) is nn.Linear or type(module).__name__ == "FalconLinear"
            if not (is_linear and module in in_blocks and is_projection(name, module)):
                continue
            owner, _, part = name.rpartition(".")
            # A state-space layer's kernels read its inner weights themselves, past any adapter.
            is_state_space = all(hasattr(self.get_submodule(owner), key) for key in ("A_log", "D"))
            is_bypassed = is_state_space and part != "in_proj"
            is_routed = re.search(r"\.experts\.\w*\d", name)  # may get no token, and so no gradient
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

        Without `positions`, each row is one sample. With `head`, the result is what it makes of the final
        states at `places` and the head's matrix, and the model computes no logits to speak of.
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


class AdaptedLinear(LoRALinear):
    """transformers' code often asks a projection for its weight's dtype or device."""

    @property
    def weight(self) -> Any:
        return self.base.weight

    @property
    def bias(self) -> Any:
        return self.base.bias


def _build(config: Any, dtype: torch.dtype) -> nn.Module:
    kind = getattr(transformers, class_name(config))
    # The fused attention kernel would silently leave a softcap out.
    is_capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    try:
        with _parameters_on_meta():
            return kind._from_config(config, dtype=dtype, attn_implementation="eager" if is_capped else None)
    except Exception as error:  # each class has checks of its own
        reason = " ".join(str(error).split())
        raise ModelError(f"transformers cannot build this {kind.__name__}: {reason:.300}") from error


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, param: nn.Parameter) -> Any:
        return param if param.is_meta else nn.Parameter(param.to("meta"), param.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
