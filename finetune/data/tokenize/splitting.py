"""A conversation that becomes several samples, since its format rewrites the history as it goes on."""

from finetune.data.types import RowError, Sample

# Splitting repeats the history for each reply, so its cost grows with the square of the length.
MAX_SPLIT_REPLIES = 500
MAX_SPLIT_SIZE = 100_000_000  # characters of a template's text, or tokens of Mistral's

SPLIT = "split into several samples, so that each reply follows its serving prompt"
LAST_PART_ONLY = "earlier replies not trained, as `data.instruct.dynamic_chunk_fn_call` is false"


def check_split_size(replies: int, size: int) -> None:
    if replies > MAX_SPLIT_REPLIES or size > MAX_SPLIT_SIZE:
        raise RowError(
            "The conversation is too long for a chat format that repeats the history for each reply "
            f"(the limits are {MAX_SPLIT_REPLIES} replies and {MAX_SPLIT_SIZE:,} characters or tokens "
            "over all its samples). Divide it into shorter conversations.",
            f"{replies} replies",
        )


def keep_parts(samples: list[Sample], last_only: bool, notes: set[str]) -> list[Sample]:
    if len(samples) > 1:
        notes.add(LAST_PART_ONLY if last_only else SPLIT)
    return samples[-1:] if last_only else samples
