"""Helpers for the data tests."""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from finetune.args import TrainArgs
from finetune.data.args import DataArgs
from finetune.data.dataset import load_datasets
from finetune.data.tokenize.tokenizer import load_tokenizer
from tests.tiny_tokenizer import write_tokenizer

_FOLDER = tempfile.TemporaryDirectory()


@cache
def tokenizer(chat_template="chatml"):
    return load_tokenizer(write_tokenizer(Path(_FOLDER.name)), chat_template)


def chat(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    """`content` is bytes, text or a list of rows."""
    content = jsonl(content) if isinstance(content, list) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def load(folder, seq_len=2048, using=None, no_eval=False, **data):
    args = TrainArgs(DataArgs(**data), cache_dir=str(folder / ".cache"), seq_len=seq_len, no_eval=no_eval)
    return load_datasets(args, using or tokenizer())


def load_file(folder, content, name="rows.jsonl", setting="instruct_data", **options):
    return load(folder, **{setting: write(folder / name, content)}, **options)


def samples(source):
    return [source.sample(index) for index in range(len(source.sizes))]


def trained_texts(datasets):
    return [tokenizer().decode(s.tokens[s.trained]) for source in datasets.train for s in samples(source)]


def as_lists(datasets):
    return [np.stack(sample).tolist() for source in datasets.train for sample in samples(source)]
