"""Tiny tokenizers with each family's own tokens, and its real template from trl or mistral-common."""

import json
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from tests.test_utils import write_native_model
from tests.tiny_tokenizer import write_tokenizer

TRL = Path(distribution("trl").locate_file("trl/chat_templates"))


class Tokens(NamedTuple):
    """Each field lists tokens with spaces between them."""

    stops: str  # generation_config.json's. The first is the `eos_token`
    special: str
    plain: str = ""  # added, but not special
    begin: str | None = None
    strips: bool = False  # whether the tokens swallow the white space after them


QWEN = Tokens(
    "<|im_end|> <|endoftext|>",
    "<|im_start|>",
    "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
)
GEMMA4_SPECIAL = (
    '<bos> <|turn> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> '
    "<|tool_call> <tool_call|> <tool_response|>"
)
MISTRAL_SPECIAL = (
    "<s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
    "[TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [TOOL_CONTENT] [/TOOL_RESULTS] [THINK] [/THINK]"
)
TOKENS = {  # by the start of a template's name
    "qwen": QWEN,
    "gemma3": Tokens("<eos> <end_of_turn>", "<bos> <start_of_turn>", begin="<bos>"),
    "gemma4": Tokens("<eos> <turn|> <|tool_response>", GEMMA4_SPECIAL, begin="<bos>"),
    "gptoss": Tokens(
        "<|return|> <|endoftext|> <|call|>", "<|start|> <|end|> <|message|> <|channel|> <|constrain|>"
    ),
    "phi4_mini": Tokens(
        "<|endoftext|> <|end|>",
        "<|system|> <|user|> <|assistant|>",
        "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <|tool_response|>",
        strips=True,
    ),
    "phi4": Tokens("<|im_end|> <|endoftext|>", "<|im_start|> <|im_sep|>", strips=True),
    "mistral": Tokens("</s>", MISTRAL_SPECIAL, begin="<s>"),
}
# mistral-common writes the templates of Mistral Small 3.1 and 3.2, and of Ministral 3.
MISTRAL_VERSIONS = {"mistral_small_3_1": "v7", "mistral_small_3_2": "v11", "mistral_ministral_3": "v13"}


def template_source(name):
    if name not in MISTRAL_VERSIONS:
        return (TRL / f"{name}.jinja").read_text(encoding="utf-8")
    from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    version = MISTRAL_VERSIONS[name]
    return generate_chat_template(
        spm=False,
        tokenizer_version=TokenizerVersion(version),
        image_support=True,
        audio_support=False,
        thinking_support=version == "v13",
        default_system_prompt=None,
        plain_thinking_support=False,
        use_special_token_variables=True,
        model_settings_fields=None,
        reasoning_effort_values=None,
        reasoning_effort_default=None,
    )


def write_family_tokenizer(folder, name, lists_stops=True):
    """Writes fewer than 320 entries. A base model may have no generation_config.json that `lists_stops`."""
    tokens = next(tokens for start, tokens in TOKENS.items() if name.startswith(start))
    stops = tokens.stops.split()
    special = [*stops, *tokens.special.split()]
    config = {"eos_token": stops[0], "bos_token": tokens.begin, "chat_template": template_source(name)}
    folder = write_tokenizer(folder, special, **config)

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(text, rstrip=tokens.strips, special=True) for text in special])
    plain = [AddedToken(text, rstrip=tokens.strips, normalized=False) for text in tokens.plain.split()]
    tokenizer.add_tokens(plain)
    tokenizer.save(str(folder / "tokenizer.json"))
    if lists_stops:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(len(stops)))}))
    return folder


def write_family_model(folder, name):
    """The tiny test model, speaking this family's chat format."""
    return write_family_tokenizer(write_native_model(folder), name)
