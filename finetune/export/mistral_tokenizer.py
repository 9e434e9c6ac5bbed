"""One of Mistral's tokenizers as a tokenizer.json and a chat template, for tools without mistral-common."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from finetune.data.tokenize.mistral import MistralTokenizer
from finetune.files import json_bytes

logger = logging.getLogger(__name__)
SPACE = "▁"  # SentencePiece's symbol for a space


def write_converted(folder: Path, mistral: object) -> None:
    assert isinstance(mistral, MistralTokenizer)
    backend = mistral.backend
    if mistral.path.name == "tekken.json":
        converted = _from_tekken(backend, json.loads(mistral.content)["config"]["pattern"])
    else:
        converted = _from_sentencepiece(backend._model)
        (folder / "tokenizer.model").write_bytes(mistral.content)  # llama.cpp looks only for this name
    controls = [backend.id_to_piece(index) for index in sorted(backend.special_ids)]
    converted.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in controls])
    begin = ("<s>", backend.bos_id)
    converted.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [begin])
    (folder / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "clean_up_tokenization_spaces": False,
        "fix_mistral_regex": False,  # stops transformers warning of a faulty regex that this file lacks
    }
    (folder / "tokenizer_config.json").write_bytes(json_bytes(config))
    (folder / "chat_template.jinja").write_text(_template(mistral), encoding="utf-8")
    if mistral.version in (2, 3):
        logger.warning(
            f"Mistral's v{mistral.version} format rewrites tool results that are JSON, and a chat template "
            "cannot. If you serve with tools, write those as json.dumps(result, ensure_ascii=False) does."
        )


def _template(mistral: MistralTokenizer) -> str:
    bare_prompt = mistral.decode(mistral.encode_prompt([{"role": "user", "content": "a"}]))
    # llama.cpp picks its tool-call parser by the tokens in the template's source, so omit unused ones.
    values = {
        "version": mistral.version,
        "has_thoughts": mistral.holds_reasoning,
        "sees": mistral.vision.can_see,
        "id_token": "[CALL_ID]" if mistral.version == 11 else "",
        "arguments_token": "[ARGS]" if mistral.version >= 11 else "",
        "model_settings": bare_prompt.removeprefix("<s>").partition("[INST]")[0],
    }
    lines = [f"{{%- set {name} = {json.dumps(value)} %}}\n" for name, value in values.items()]
    return "".join(lines) + Path(__file__).with_name("mistral.jinja").read_text(encoding="utf-8")


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """The BPE merges. SentencePiece and Tekken merge any two neighbours that form a token, by rank."""
    pairs = [(token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token))]
    pairs = [(left, right) for left, right in pairs if left in ranks and right in ranks]
    # Runs of spaces tie in SentencePiece, which extends the leftmost, so longer left parts go first.
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], -len(pair[0])))


def _from_sentencepiece(model: Any) -> Tokenizer:
    ids = {model.id_to_piece(index): index for index in range(model.vocab_size())}
    ranks = {
        piece: -model.get_score(index)
        for piece, index in ids.items()
        if not (model.is_control(index) or model.is_byte(index) or model.is_unknown(index))
    }
    converted = Tokenizer(models.BPE(ids, _merges(ranks), unk_token="<unk>", byte_fallback=True))
    # Normalizers run on each span between control tokens, so each gets a space, as in mistral-common.
    converted.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    converted.decoder = decoders.Sequence(steps)
    return converted


def _from_tekken(tekken: Any, pattern: str) -> Tokenizer:
    # Byte-level BPE writes a printable byte as its Latin-1 character, and the others from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    invisible = [byte for byte in range(256) if chr(byte) not in alphabet]
    letters = {byte: 256 + place for place, byte in enumerate(invisible)}
    plain = range(tekken.num_special_tokens, tekken.n_words)
    ranks = {tekken.id_to_byte_piece(index).decode("latin-1").translate(letters): index for index in plain}
    ids = {tekken.id_to_piece(index): index for index in tekken.special_ids} | ranks

    converted = Tokenizer(models.BPE(ids, _merges(ranks), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    converted.decoder = decoders.ByteLevel()
    return converted
