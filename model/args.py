"""The shape and maths of a network, whichever format described it.

The fields of ModelArgs, RopeArgs and MoeArgs enter the digest by which a stored run knows its base model.
"""

from dataclasses import dataclass, field
from typing import Any

FALLBACK = "transformers"  # `ModelArgs.family` of any model that transformers runs for us
MAX_LAYERS = 4096


class ModelError(ValueError):
    """A model that cannot be run as its files describe it."""


class Declined(ModelError):
    """A valid config that our own network does not compute. transformers may still run it."""


class QuantisationError(ModelError):
    """Weights in a form that cannot be trained, whichever code runs the model."""


@dataclass(frozen=True)
class RopeArgs:
    theta: float = 1e4
    kind: str = "default"  # or linear, llama3, yarn
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0  # this and the next are for llama3 scaling only
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # this and the rest are YaRN's settings
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0


@dataclass(frozen=True)
class MoeArgs:
    num_experts: int
    num_experts_per_tok: int
    hidden_dim: int
    renormalise: bool = True  # whether the chosen experts' weights sum to one
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class LayerShape:
    """What the FLOP count and the memory estimate need to know about a layer, besides its weights."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    hidden_dim: int  # the feed-forward width that one token passes through
    attends: bool = True  # False for linear attention, whose cost per token does not grow with the length
    # How many values per token the layer saves for the backward pass, beyond what a PlainBlock saves:
    more_kept: int = 0  # when nothing is recomputed
    more_uncompiled: int = 0  # in addition, when it is not compiled
    more_products: int = 0  # outputs of projections, which selective recomputation saves too
    more_in_full: int = 0  # only in a full fine-tune, for the gradients of its own weights
    more_inputs: int = 0  # inputs beside the residual stream, which are always saved


@dataclass(frozen=True)
class ModelArgs:
    family: str  # Hugging Face's `model_type`
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    hidden_dim: int
    vocab_size: int
    norm_eps: float
    windows: tuple[int | None, ...]  # each layer's sliding window, counting the current token, or None
    rope: RopeArgs = field(default_factory=RopeArgs)
    no_rope_layers: tuple[int, ...] = ()
    max_positions: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    moe: MoeArgs | None = None

    # For a family that Mistral's params.json cannot describe. Checkpoints and exports copy its config.
    config_json: str = field(default="", compare=False)
    wrapper: str = ""  # if this is the text part of a multimodal model, that model's `model_type`
    own_blocks: bool = False  # True if the family has its own block class, with Hugging Face's names
    sinks: bool = False  # whether the model has attention sinks: see model/attention.py
    layer_shapes: tuple[LayerShape, ...] = ()  # one per layer, if the fields above do not describe them
    length_limit: int | None = None  # LongRoPE switches factors past this, so longer samples are refused
    logit_softcap: float | None = None  # if set, the output head squashes logits to within this, by tanh
    n_kv_shared_layers: int = 0  # how many of the last layers reuse earlier layers' keys and values
    fits_float16: bool = True  # False if the published weights give activations that overflow fp16
    two_way_layers: tuple[int, ...] = ()  # the layers in which an image's tokens also see its later ones
    mrope_pairs: tuple[int, ...] = ()  # M-RoPE: how many RoPE pairs follow an image's row, and its column
    image_stand_in: int = 0  # the token whose per-layer embedding an image's tokens take
    details: Any = None  # family-specific settings: a frozen dataclass that only that family's code reads

    def __post_init__(self) -> None:
        for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim", "vocab_size"):
            require_count(name, getattr(self, name))
        for window in self.windows:
            if window is not None:
                require_count("sliding_window", window)
        if len(self.windows) != self.n_layers:
            raise ModelError(f"{len(self.windows)} layer types are given for {self.n_layers} layers")
        if self.n_heads % self.n_kv_heads or self.head_dim % 2:
            raise ModelError("the key heads must divide the query heads, and `head_dim` must be even")
        if self.moe:
            require_count("num_experts_per_tok", self.moe.num_experts_per_tok, self.moe.num_experts)

    def why_too_long(self, tokens: int) -> str:
        """The end of the message "X has N tokens, ...". Empty if a sample of that length can be run."""
        if self.length_limit is None or tokens <= self.length_limit:
            return ""
        return f"but beyond {self.length_limit} this model switches LongRoPE factors, which is not supported"

    @property
    def is_fallback(self) -> bool:
        return self.family == FALLBACK

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer not in self.moe.dense_layers

    @property
    def linear_layers(self) -> list[int]:
        return [layer for layer, shape in enumerate(self.layer_shapes) if not shape.attends]

    def shape_of(self, layer: int) -> LayerShape:
        if self.layer_shapes:
            return self.layer_shapes[layer]
        hidden_dim = self.hidden_dim
        if self.moe and self.has_experts(layer):
            hidden_dim = self.moe.hidden_dim * self.moe.num_experts_per_tok
        return LayerShape(self.n_heads, self.n_kv_heads, self.head_dim, hidden_dim)


def require_count(name: str, value: Any, most: int = 2**31) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ModelError(f"`{name}` must be a whole number from 1 to {most}, not {value!r:.80}")
    return value


def refuse_fields(fields: dict[str, Any], harmless: dict[str, Any]) -> None:
    """Raises if a key of `harmless` is set in `fields` to anything but null or its value in `harmless`."""
    for name, neutral in harmless.items():
        if fields.get(name) not in (None, neutral):
            raise ModelError(f"`{name}: {fields[name]!r:.80}` changes the maths, and is not supported")
