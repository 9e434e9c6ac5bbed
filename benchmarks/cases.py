"""What is measured: each case's model, step, contenders and targets."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks import workloads
from finetune.args import TrainArgs
from finetune.data.args import DataArgs

Settings = dict[str, Any]
NO_RECOMPUTE, RECOMPUTE = {"checkpoint": False}, {"checkpoint": True}
WITH_FLOAT8 = {"ours": {}, "ours, float8": {"base_dtype": "float8"}}


@dataclass
class Target:
    ratio: float  # at least, of our speed to Unsloth's
    gib: float = 0  # at most, if given


@dataclass
class Case:
    name: str
    model: Settings | None  # the config of a random model. None: SmolLM2, on conversations
    seq_len: int
    batch_size: int = 1
    rows_per_pack: int = 1  # 0: the rows are a file's conversations, under a real tokenizer
    steps: int = 14
    warm_up: int = 3
    gib: float = 0  # what every contender is held to
    room: float = math.inf  # GiB of the card that a contender needs at most, to warm up beside others
    peer_room: float = 0  # if a peer's is another
    ours: dict[str, Settings] = field(default_factory=lambda: {"ours": {}})
    peers: Settings | None = None  # None: there is nothing to compare with
    targets: dict[str, Target] = field(default_factory=dict)

    @property
    def row_tokens(self) -> int:
        """How many tokens the model reads of each row. 0: the rows differ."""
        return self.seq_len // self.rows_per_pack if self.model and self.rows_per_pack else 0

    def contenders(self, peers: list[str]) -> dict[str, Settings]:
        """The peers come first, so that each of our rows can be given its ratio at once."""
        return {name: self.peers for name in peers if self.peers is not None} | self.ours

    def as_toy(self) -> "Case":
        if self.model is None:
            return self
        seq_len = min(self.seq_len // 32, 256) if self.rows_per_pack else self.seq_len
        steps = min(self.steps, self.warm_up + 3)
        model = workloads.with_fewest_layers(self.model) | workloads.TINY
        return replace(self, model=model, seq_len=seq_len, steps=steps, gib=0)

    def model_folder(self, folder: Path) -> Path:
        assert self.model is not None
        shape = f"{self.model['model_type']}-{self.model['num_hidden_layers']}-of-{self.model['hidden_size']}"
        return folder / (shape if self.rows_per_pack else f"{shape}-real-tokenizer")

    def train_args(self, folder: Path, settings: Settings, chats: str | None = None) -> TrainArgs:
        """Writes the data into `folder`. The model is the caller's to write."""
        if self.model is None:
            path = chats or workloads.write_chats(folder / "chats.jsonl")
            data = DataArgs(instruct_data=str(Path(path).resolve()), share_prefixes=False)
            model = workloads.SMOLLM2
        elif not self.rows_per_pack:
            assert chats
            # In the file's order, no row meets itself in the step where an epoch ends.
            data = DataArgs(instruct_data=str(Path(chats).resolve()), shuffle=False)
            model = str(self.model_folder(folder))
            settings = settings | {"chat_template": "chatml"}
        else:
            rows = 4 * self.batch_size * self.rows_per_pack  # whole steps, so no row meets itself
            path = folder / f"{rows}-rows-of-{self.row_tokens}.jsonl"
            if not path.exists():
                workloads.write_documents(path, rows, self.row_tokens)
            data = DataArgs(data=str(path))
            model = str(self.model_folder(folder))
        step = {"seq_len": self.seq_len, "batch_size": self.batch_size, "max_steps": self.steps}
        return TrainArgs(data, model, cache_dir=str(folder), no_ckpt=True, **step, **settings)


MAIN_GPU_CASES = [
    Case(
        "0.6B, 8 x 256",
        workloads.QWEN3_0_6B,
        seq_len=2048,
        rows_per_pack=8,
        steps=60,
        warm_up=5,
        room=7,
        peers=NO_RECOMPUTE,
        targets={"ours": Target(10)},
    ),
    Case(
        "0.6B, 8 x 2,048",
        workloads.QWEN3_0_6B,
        seq_len=2048,
        batch_size=8,
        room=30,
        peers=NO_RECOMPUTE,
        targets={"ours": Target(3)},
    ),
    Case(
        "7B, 2 x 1,024",
        workloads.MISTRAL_7B,
        seq_len=1024,
        batch_size=2,
        steps=24,
        room=26,
        ours=WITH_FLOAT8,
        peers=NO_RECOMPUTE,
        targets={"ours": Target(2.3), "ours, float8": Target(3.1)},
    ),
    Case(
        "7B, 8 x 1,024",
        workloads.MISTRAL_7B,
        seq_len=1024,
        batch_size=8,
        room=50,
        ours=WITH_FLOAT8,
        peers=NO_RECOMPUTE,
        targets={"ours": Target(1.12, gib=42), "ours, float8": Target(1.65, gib=36)},
    ),
    Case(
        "Qwen3.5-9B, 8 x 1,024",
        workloads.QWEN3_5_9B,
        seq_len=1024,
        batch_size=8,
        steps=10,
        room=90,
        peer_room=30,
        peers=RECOMPUTE,  # its default
        targets={"ours": Target(1.8)},
    ),
    Case(
        "4B, tool calls",
        workloads.QWEN3_4B,
        seq_len=2048,
        batch_size=8,
        rows_per_pack=0,
        steps=20,
        warm_up=4,
        room=60,
        peer_room=70,
        peers=NO_RECOMPUTE,
        targets={"ours": Target(5)},
    ),
]
GPU_CASES = [
    *MAIN_GPU_CASES,
    Case(
        "32,768 in 24 GiB",
        workloads.MISTRAL_7B,
        seq_len=32768,
        steps=4,
        warm_up=1,
        gib=24,
        room=26,
        peers=RECOMPUTE,
        targets={"ours": Target(1.05)},
    ),
    Case(
        "Qwen3.5-4B, 8 x 1,024",
        workloads.QWEN3_5_4B,
        seq_len=1024,
        batch_size=8,
        peers=NO_RECOMPUTE,
        targets={"ours": Target(1.1)},
    ),
    Case(
        "Gemma 4 E2B, 8 x 1,024",
        workloads.GEMMA4_E2B,
        seq_len=1024,
        batch_size=8,
        peers=NO_RECOMPUTE,
        targets={"ours": Target(1.1)},
    ),
    Case("8 x 1,024 in 22 GiB", workloads.MISTRAL_7B, seq_len=1024, batch_size=8, gib=22, peers=RECOMPUTE),
    Case("32,768 in 78 GiB", workloads.MISTRAL_7B, 32768, steps=4, warm_up=1, gib=78, peers=RECOMPUTE),
    Case("2,048 in 8 GiB", workloads.MISTRAL_7B, 2048, gib=8, ours={"ours, nf4": {"base_dtype": "nf4"}}),
    Case("262,144 in 78 GiB", workloads.MISTRAL_7B, 262144, steps=2, warm_up=1, gib=78),
    Case("experts, 8 x 1,024", workloads.QWEN3_30B_A3B, seq_len=1024, batch_size=8, peers=NO_RECOMPUTE),
]
CPU_CASES = [
    Case(
        "SmolLM2, 896 a step",
        model=None,
        seq_len=896,
        steps=8,
        warm_up=1,
        ours={"ours": {}, "ours, recomputing": RECOMPUTE},
        peers=NO_RECOMPUTE,
    ),
    Case("Small Qwen3.5, 1,024", workloads.SMALL_QWEN3_5, 1024, steps=6, warm_up=1, peers=NO_RECOMPUTE),
    Case("Small Gemma 4, 1,024", workloads.SMALL_GEMMA4, 1024, steps=6, warm_up=1, peers=NO_RECOMPUTE),
]
