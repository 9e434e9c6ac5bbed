"""A tiny model with a few favourite answers, so that groups have repeats, and some answers are cut off."""

import functools
import json
from pathlib import Path

import torch
from transformers import AutoTokenizer

from finetune.tasks.reward_code import naming
from tests.test_utils import MODEL_PATH, run_training, tiny_args
from tests.tiny_models import their_model, write_model
from tests.tiny_tokenizer import write_tokenizer

ROOT = Path(MODEL_PATH).parent / "reinforcement"
MAX_TOKENS = 5
SAMPLES = 4
# Every third row's reward is the same for any answer.
ROWS = [
    {"prompt": [{"role": "user", "content": "?" * (n % 4) + str(n)}], "answer": "a", "is_flat": n % 3 == 0}
    for n in range(24)
]
REWARD_FILE = """
def has_few_b(completions, is_flat, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [0.1 if flat else -text.count("b") for text, flat in zip(texts, is_flat)]
"""


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@functools.cache
def talker(name="student", replies=("a", "b", "ab", "bba", "abbbbbb"), **config):
    """It pads with its stop token, as SmolLM2 does, and its head has more rows than there are tokens."""
    folder = write_model(ROOT / name, "smollm2", **{"num_hidden_layers": 2} | config)
    write_tokenizer(folder, pad_token="<|im_end|>")
    model, tokenizer = their_model(folder), AutoTokenizer.from_pretrained(folder)
    chats = [[*row["prompt"], {"role": "assistant", "content": each}] for row in ROWS[:4] for each in replies]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(40):
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def teacher():
    return talker("teacher", ("b", "bb", "bb", "ba"), hidden_size=64, vocab_size=288)


def reward_args(run_dir, settings=None, **top_level):
    if not (ROOT / "rewards.py").exists():
        ROOT.mkdir(exist_ok=True)
        write_rows(ROOT / "train.jsonl", ROWS[:12])
        write_rows(ROOT / "eval.jsonl", ROWS[12:])
        (ROOT / "rewards.py").write_text(REWARD_FILE)
    defaults = {
        "model_id_or_path": talker(),
        "data.instruct_data": ROOT / "train.jsonl",
        "data.eval_instruct_data": ROOT / "eval.jsonl",
        "reinforcement.rewards": [f"{ROOT}/rewards.py:has_few_b"],
        "reinforcement.prompts": 3,
        "reinforcement.samples": SAMPLES,
        "reinforcement.max_tokens": MAX_TOKENS,
    }
    return tiny_args(run_dir, defaults | (settings or {}), **top_level)


def train_with(rewards, run_dir, settings=None, **top_level):
    with naming(rewards) as names:
        return run_training(
            reward_args(run_dir, {"reinforcement.rewards": names} | (settings or {}), **top_level)
        )
