"""Each source is tokenised once. A run that finds its entry loads none of the code that reads rows."""

from pathlib import Path

from finetune.data.cache.entry import Tokenised, open_entry
from finetune.data.cache.key import entry_key
from finetune.data.read.paths import SourceSpec, stamps_of
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError


def load_tokens(
    spec: SourceSpec, tokenizer: Tokenizer, columns: dict[str, str], cache_folder: Path
) -> Tokenised:
    stamps = stamps_of(spec.files)  # taken first, so that an edit while the key is hashed shows too
    entry = cache_folder / "tokens" / entry_key(spec, tokenizer.fingerprint, columns)
    try:
        tokenised = open_entry(entry)
        if tokenised is None:
            from finetune.data.cache.writer import build_once

            build_once(entry, spec, tokenizer, columns, stamps)
            tokenised = open_entry(entry)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {entry.parent}: {error.strerror or error}. "
            "Set `cache_dir` to a writable folder with about twice the data's size free."
        ) from error
    assert tokenised
    return tokenised
