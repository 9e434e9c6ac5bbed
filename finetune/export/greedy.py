"""Labels and JSON are scored greedily, so an export that gives them decodes greedily by default."""

from collections import Counter
from itertools import islice
from pathlib import Path

from finetune.data.labels import are_few
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.export.examples import ROWS_READ
from finetune.inference.exam import are_json, are_short
from finetune.inference.held_out import replies_of
from finetune.inference.own_rows import OwnRows
from finetune.inference.saved import SavedModel
from finetune.inference.tool_calls import without_thoughts
from finetune.json_file import read_json
from model.formats.tensor_file import write_json

GENERATION = "generation_config.json"


def answers_are_fixed(saved: SavedModel, tokenizer: Tokenizer) -> bool:
    """Whether a run's replies are labels or JSON. If its data has gone, they are taken to be."""
    if not saved.origin.settings.get("data.instruct_data"):
        return False
    training = OwnRows(saved, tokenizer, ()).find_training() if saved.origin.run_dir else None
    if not training:
        return True
    first = islice(replies_of(training.train, tokenizer.stop_ids), ROWS_READ)
    replies = [without_thoughts(tokenizer.decode(reply.tokens)) for reply in first]
    return are_json(replies) or (are_short(replies) and are_few(Counter(replies)))


def make_greedy(folder: Path) -> None:
    """Drops the base's sampling and penalties. transformers reads `do_sample`, and servers `temperature`."""
    ids = {key: value for key, value in read_json(folder / GENERATION).items() if key.endswith("_token_id")}
    write_json(folder / GENERATION, ids | {"do_sample": False, "temperature": 0.0})
