"""What is refused before transformers is imported, since installing it would not help."""

from typing import Any

from model.args import ModelError

OTHER_TASKS = ("ForMaskedLM", "ForPreTraining", "Classification", "ForQuestionAnswering")


def not_causal(name: str) -> ModelError:
    return ModelError(
        f"{name!s:.80} is not a causal language model. Only models that predict the next token can be tuned"
    )


def refuse_hopeless(fields: dict[str, Any]) -> None:
    architectures = fields.get("architectures") or []
    if not isinstance(architectures, list) or not all(isinstance(name, str) for name in architectures):
        raise ModelError("`architectures` must be a list of names")
    for name in architectures:
        if name.endswith(OTHER_TASKS):
            raise not_causal(name)
    if fields.get("is_encoder_decoder"):
        raise not_causal(f"The encoder-decoder {fields.get('model_type')}")
