"""Images in llama.cpp, which reads the vision tower from a second file and sizes images by its own code."""

from pathlib import Path

from safetensors.torch import save_file

from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.export.tokenizer import literal
from finetune.export.weights import RoundedWeights
from finetune.model.args import ModelArgs
from finetune.vision.families import Sizing

MMPROJ = "mmproj.gguf"
USUAL_BATCH = 512  # llama.cpp's tokens in a pass. An image whose tokens see each other must fit in one

# llama.cpp gives a template one text, with a marker such as <__media_a1b2__> for each image. This Jinja makes
# parts of it again, so that the trained template spaces them as in training, and then puts the marker back.
AROUND_TEMPLATE = """{%- set media = namespace(marker='', messages=[], parts=[]) %}
{%- for turn in messages %}
    {%- set text = turn['content'] %}
    {%- if turn['role'] == 'user' and text is string and '<__media_' in text %}
        {%- set media.marker = '<__media_' ~ text.split('<__media_')[1].split('>')[0] ~ '>' %}
        {%- set media.parts = [] %}
        {%- for piece in text.split(media.marker) %}
            {%- set image = [] if loop.first else [{'type': 'image'}] %}
            {%- set words = [{'type': 'text', 'text': piece}] if piece else [] %}
            {%- set media.parts = media.parts + image + words %}
        {%- endfor %}
        {%- set media.messages = media.messages + [{'role': 'user', 'content': media.parts}] %}
    {%- else %}
        {%- set media.messages = media.messages + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = media.messages %}
{%- set whole_prompt %}
SOURCE{{ '' }}{% endset %}
{{- whole_prompt.split(WRITTEN) | join(SPACE ~ media.marker ~ SPACE) if media.marker else whole_prompt }}"""


def with_media_markers(source: str, sizing: Sizing) -> str:
    """The chat template for llama.cpp, which writes the tokens around an image itself, but no white space."""
    text = sizing.text((1, 1))
    space = text[: len(text) - len(text.lstrip())]
    written = sizing.around_marker[0] + sizing.marker + sizing.around_marker[1]
    wrapper = AROUND_TEMPLATE.replace("WRITTEN", literal(written)).replace("SPACE", literal(space))
    return wrapper.replace("SOURCE", source.removesuffix("\n"))  # Jinja drops a template's last newline


def add_row_break(merged: Path, weights: RoundedWeights, tokenizer: Tokenizer) -> None:
    """Mistral's mmproj file needs [IMG_BREAK]'s embedding, but the converter skips `language_model.*`."""
    if token := tokenizer.token_id("[IMG_BREAK]"):
        rows = weights.read("tok_embeddings.weight")[: token + 1].clone()
        save_file({"embed_tokens.weight": rows}, merged / "model-break.safetensors")
        (merged / "model.safetensors.index.json").unlink(missing_ok=True)  # or only its files are read


def size_options(sizing: Sizing, model: ModelArgs) -> list[str]:
    """The options that make llama.cpp size images as nearly as it can as they were trained."""
    if not sizing.token_range:
        return []
    least, most = sizing.token_range
    batch = ["--ubatch-size", str(most)] if model.two_way_layers and most > USUAL_BATCH else []
    return ["--image-min-tokens", str(least), "--image-max-tokens", str(most), *batch]
