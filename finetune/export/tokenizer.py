"""An export's tokenizer and chat template, which give other tools the trained prompts."""

import json
import logging
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from finetune.data.forms.images import IMAGE_TAG
from finetune.data.forms.prompt_template import build_prompt
from finetune.data.tokenize.jinja import END_OF_WORDING, MARK, TEMPLATE_FILE
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.tokenize.tokenizer import EXPORTED_TEKKEN, Tokenizer
from finetune.data.tokenize.vocabulary import Vocabulary
from finetune.errors import UserError
from finetune.field_names import Wording, fold
from finetune.files import json_bytes, read_json
from finetune.inference.saved import SavedModel
from finetune.vision.pictures import IMAGE_MARK

logger = logging.getLogger(__name__)

# Jinja put before the chat template, so servers add the run's system prompt and prompt template.
DEFAULT_SYSTEM = """{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}
    {%- set messages = [{'role': 'system', 'content': LITERAL}] + messages %}
{%- endif %}
"""
FILLED_PROMPTS = """{%- set worded = namespace(parts=LITERAL, messages=[]) %}
{%- for turn in messages %}
    {%- set text = turn['content'] if turn['role'] == 'user' else none %}
    {%- set images = text[:-1] if text and text is not string else [] %}
    {%- set only_images = not images or (images[0]['type'] == 'image' and images[-1]['type'] == 'image') %}
    {%- if text and text is not string and only_images %}
        {%- set text = text[-1]['text'] %}
    {%- endif %}
    {%- if text is string and not (text.startswith(worded.parts[0]) and text.endswith(worded.parts[-1])) %}
        {%- set text = worded.parts | join(text) %}
        {%- set content = images + [{'type': 'text', 'text': text}] if images else text %}
        {%- set filled = {'role': 'user', 'content': content} %}
        {%- set worded.messages = worded.messages + [filled] %}
    {%- else %}
        {%- set worded.messages = worded.messages + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = worded.messages %}
"""


def parts_around_text(wording: Wording) -> list[str]:
    """The fixed texts around the placeholder of a one-column prompt template. Empty for other templates."""
    if len({fold(name) for name in wording.cells}) != 1 or IMAGE_TAG in wording.template:
        return []
    parts = build_prompt({wording.cells[0]: MARK}, wording).trained.split(MARK)
    return parts if any(parts) else []


def filled(text: str, parts: list[str]) -> str:
    """Wraps a user's message in the prompt template's `parts`, unless it already starts and ends so."""
    words = text.lstrip(
        IMAGE_MARK
    )  # images go before the template. A message with one elsewhere is left alone
    is_worded = not parts or (words.startswith(parts[0]) and words.endswith(parts[-1]))
    return text if is_worded or IMAGE_MARK in words else text.removesuffix(words) + words.join(parts)


def with_wording(source: str, wording: Wording) -> str:
    parts = parts_around_text(wording)
    opening = FILLED_PROMPTS.replace("LITERAL", literal(parts)) if parts else ""
    if wording.system:
        opening += DEFAULT_SYSTEM.replace("LITERAL", literal(wording.system))
    return opening + END_OF_WORDING + source if opening else source


def add_wording(folder: Path, wording: Wording) -> None:
    file = folder / TEMPLATE_FILE
    if file.is_file():
        file.write_text(with_wording(file.read_text(encoding="utf-8"), wording), encoding="utf-8")


def literal(value: Any) -> str:
    """A JSON value as a Jinja literal. llama.cpp reads no exponents, numeric escapes or ints over 64 bits."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, str):
        return "'" + value.translate(str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})) + "'"
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return str(value).lower()
    return f"('{value}' | float)"


def string_literal(text: str) -> str:
    """One printable line that Python, YAML and Go all read as `text`."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)


# --- What other tools need, beside the saved tokenizer, to make the trained tokens


def add_tokenizer_json(folder: Path, tokenizer: Tokenizer) -> None:
    """Writes a tokenizer.json for a Mistral tokenizer. Every other kind is saved with one already."""
    if not isinstance(tokenizer, TemplateTokenizer):
        from finetune.export.mistral_tokenizer import write_converted

        write_converted(folder, tokenizer)


def prepare_for_llama_cpp(folder: Path, saved: SavedModel, tokenizer: Tokenizer) -> None:
    """Adapts the tokenizer files to llama.cpp's converter, which needs tokenizer.model for SentencePiece."""
    # Move tekken.json into a subfolder, or AutoTokenizer returns a class that the converter fails on.
    if (folder / "tekken.json").is_file():
        (folder / EXPORTED_TEKKEN).parent.mkdir()
        (folder / "tekken.json").rename(folder / EXPORTED_TEKKEN)
    if not isinstance(tokenizer, TemplateTokenizer):
        return
    vocabulary = tokenizer.vocabulary
    family = (saved.whole or saved.base).args.family
    config = read_json(folder / "tokenizer_config.json")
    if not getattr(vocabulary.backend.model, "byte_fallback", False):
        # The converter recognises Phi-4 by this class name. transformers still follows tokenizer.json.
        if family == "phi3":
            config["tokenizer_class"] = "GPT2Tokenizer"
    elif not family.startswith("gemma4"):  # for Gemma 4, the converter does read tokenizer.json
        _find_sentencepiece(folder / "tokenizer.model", saved, vocabulary)
        added = vocabulary.backend.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {index: added[index].__getstate__() for index in sorted(added)}
        config["add_prefix_space"] = _puts_space(tokenizer)
    (folder / "tokenizer_config.json").write_bytes(json_bytes(config))


def _find_sentencepiece(file: Path, saved: SavedModel, vocabulary: Vocabulary) -> None:
    from sentencepiece import SentencePieceProcessor

    if not file.is_file():  # earlier releases left tokenizer.model out of checkpoints
        with suppress(UserError, FileNotFoundError):
            file.write_bytes((saved.base.folder / file.name).read_bytes())
    with suppress(OSError, RuntimeError):  # the file is missing or damaged
        model = SentencePieceProcessor(model_file=str(file))
        plain = set(range(model.vocab_size())) - set(vocabulary.added_ids.values())  # added tokens may differ
        if all(model.id_to_piece(index) == vocabulary.backend.id_to_token(index) for index in plain):
            return
    file.unlink(missing_ok=True)
    logger.warning(
        "The model has no tokenizer.model that fits its tokenizer.json, and without it llama.cpp makes "
        "other tokens. For llama.cpp or Ollama, put the original beside the base model and export again."
    )


def _puts_space(tokenizer: TemplateTokenizer) -> bool:
    """Whether the tokenizer adds a space to each span between control tokens. llama.cpp does all or none."""
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    prompt = tokenizer.template.probe(chat, prompt=True) or "a"
    encoded = tokenizer.vocabulary.backend.encode(prompt, add_special_tokens=False)
    added = set(tokenizer.vocabulary.added_ids.values())
    n_texts = sum(not is_added for is_added, _ in groupby(encoded.ids, added.__contains__))
    n_put = "".join(encoded.tokens).count("▁") - prompt.replace(" ", "▁").count("▁")
    if n_put not in (0, n_texts):
        logger.warning(
            "This tokenizer puts a space before some parts of a prompt and not others, which llama.cpp "
            "cannot do. Its prompts will differ from the trained ones by those spaces."
        )
    return n_put > n_texts / 2
