"""What other tools need, beside the saved tokenizer, to make the trained tokens."""

import logging
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from finetune.data.tokenize.jinja import render_probe
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.tokenize.tokenizer import TEKKEN_ASIDE, Tokenizer
from finetune.data.tokenize.vocabulary import Vocabulary
from finetune.errors import UserError
from finetune.inference.saved import SavedModel
from finetune.json_file import read_json
from model.formats.reader import PROCESSOR_FILES
from model.formats.tensor_file import write_json

logger = logging.getLogger(__name__)


def add_tokenizer_json(folder: Path, tokenizer: Tokenizer) -> None:
    """Only Mistral's tokenizers are saved without one."""
    if not isinstance(tokenizer, TemplateTokenizer):
        from finetune.data.tokenize.mistral import MistralTokenizer
        from finetune.export.mistral_tokenizer import write_converted

        assert isinstance(tokenizer, MistralTokenizer)
        write_converted(folder, tokenizer)


def add_processor_files(folder: Path, saved: SavedModel) -> None:
    """A vision model's, from its base: adapters have none, nor have some checkpoints of earlier releases."""
    with suppress(UserError):
        for file in saved.base.folder.glob(PROCESSOR_FILES):
            (folder / file.name).write_bytes(file.read_bytes())


def prepare_for_llama_cpp(folder: Path, saved: SavedModel, tokenizer: Tokenizer) -> None:
    """Its converter reads a SentencePiece vocabulary from tokenizer.model, and not from tokenizer.json."""
    if (folder / "tekken.json").is_file():  # AutoTokenizer would return a class that the converter fails on
        (folder / TEKKEN_ASIDE).parent.mkdir()
        (folder / "tekken.json").rename(folder / TEKKEN_ASIDE)
    if not isinstance(tokenizer, TemplateTokenizer):
        return
    vocabulary = tokenizer.vocabulary
    family = (saved.whole or saved.base).args.family
    config = read_json(folder / "tokenizer_config.json")
    if not getattr(vocabulary.backend.model, "byte_fallback", False):
        if family == "phi3":  # the converter knows Phi-4 by this name. transformers follows tokenizer.json
            config["tokenizer_class"] = "GPT2Tokenizer"
    elif not family.startswith("gemma4"):  # for which it does read tokenizer.json
        _find_sentencepiece(folder / "tokenizer.model", saved, vocabulary)
        added = vocabulary.backend.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {index: added[index].__getstate__() for index in sorted(added)}
        config["add_prefix_space"] = _puts_space(tokenizer)
    write_json(folder / "tokenizer_config.json", config)


def _find_sentencepiece(file: Path, saved: SavedModel, vocabulary: Vocabulary) -> None:
    if not file.is_file():  # earlier releases left it out of checkpoints
        with suppress(UserError, FileNotFoundError):
            file.write_bytes((saved.base.folder / file.name).read_bytes())
    if not _has_same_pieces(file, vocabulary):
        file.unlink(missing_ok=True)
        logger.warning(
            "The model has no tokenizer.model that fits its tokenizer.json, and without it llama.cpp makes "
            "other tokens. For llama.cpp or Ollama, put the original beside the base model and export again."
        )


def _has_same_pieces(file: Path, vocabulary: Vocabulary) -> bool:
    """Added tokens do not count: a publisher may have renamed spare ones."""
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_file=str(file))
    except (OSError, RuntimeError):
        return False
    plain = set(range(model.vocab_size())) - set(vocabulary.added_ids.values())
    return all(model.id_to_piece(index) == vocabulary.backend.id_to_token(index) for index in plain)


def _puts_space(tokenizer: TemplateTokenizer) -> bool:
    """llama.cpp puts one before every text between control tokens, or before none."""
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    prompt = render_probe(tokenizer.template, chat, prompt=True) or "a"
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
