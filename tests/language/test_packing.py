"""Order, packs and prefix trees, on seeded random samples."""

from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from finetune.args import LoraArgs
from finetune.commands.check import check
from finetune.data.batches import build_batch, plain_batches, steps_of
from finetune.data.packing import Packer
from finetune.data.types import Group, Sample
from finetune.engine.own import OwnEngine
from finetune.ranks.group import get_device
from finetune.ranks.mesh import Parallel
from finetune.wrapped_model import load_model
from tests.test_utils import (
    TINY_CONFIG,
    assert_same_run,
    read_metrics,
    run_training,
    tiny_args,
    train_on_ranks,
    write_chats,
)
from tests.tiny_models import family_folder


def source_of(sizes, weight=None, shuffle=True, samples_per_row=1):
    return SimpleNamespace(
        sizes=np.array(sizes),
        targets=np.array(sizes),
        row_starts=np.arange(0, len(sizes) + 1, samples_per_row),
        weight=weight,
        shuffle=shuffle,
        has_prompts=False,
        images=lambda: ((), ()),
        group=lambda i: Group([[Sample(np.full(sizes[i] + 1, i), np.arange(sizes[i] + 1) > 0)]]),
        unshared_size=lambda i: sizes[i],
    )


def flat(packs):
    return [sample for pack in packs for sample in pack]


@pytest.mark.parametrize("seed", range(8))
def test_each_epoch_packs_each_sample_once_and_whole(seed):
    random = np.random.default_rng(seed)
    sources = [
        source_of(random.integers(1, 101, 2 * random.integers(1, 300)), samples_per_row=1 + index % 2)
        for index in range(random.integers(1, 4))
    ]
    everything = [(s, i) for s, source in enumerate(sources) for i in range(len(source.sizes))]
    packs = list(Packer(sources, 100, seed, epochs=2))
    assert all(sum(sources[s].sizes[i] for s, i in pack) <= 100 for pack in packs)
    first, second = flat(packs)[: len(everything)], flat(packs)[len(everything) :]
    assert sorted(first) == sorted(second) == everything and first != second
    assert list(islice(Packer(sources, 100, seed), len(packs) - 1)) == packs[:-1]  # the same without an end
    assert list(Packer(sources, 100, seed + 1, epochs=2)) != packs

    packer, cut = Packer(sources, 100, seed, epochs=2), random.integers(len(packs))
    assert list(islice(packer, cut)) + list(Packer(sources, 100, seed, 2, packer.position)) == packs


def test_the_order_of_a_seed_is_fixed():
    """Resumed runs rely on it. If this changes, so must ORDER_VERSION."""
    wanted = np.random.RandomState([0, 7, 0, 0]).permutation(10).tolist()
    assert [i for _, i in flat(Packer([source_of([5] * 10)], 10, 7, epochs=1))] == wanted


def test_unshuffled_sources_keep_their_order_and_part_of_an_epoch_counts_rows():
    sources = [source_of([4] * 3, shuffle=False), source_of([4] * 3, shuffle=False)]
    in_order = [(s, i) for s in range(2) for i in range(3)]
    assert flat(Packer(sources, 8, 0, epochs=1.5)) == in_order + in_order[:3]


def test_weights_are_shares_of_rows():
    sources = [source_of([3] * 14, weight=7, samples_per_row=2), source_of([50] * 93, weight=3)]
    drawn = Counter(flat(Packer(sources, 100, 0, epochs=3)))
    assert {drawn[0, i] for i in range(14)} == {30}  # 210 of 300 rows, each used up before any repeats
    assert Counter(drawn[1, i] for i in range(93)) == {1: 90, 0: 3}


def test_packs_are_tight():
    sizes = np.random.default_rng(0).lognormal(5.3, 0.4, 1000).astype(int)
    for seq_len, waste in ((8192, 0.01), (1024, 0.02)):
        packs = list(Packer([source_of(sizes)], seq_len, 0, epochs=1))[:-1]
        assert sum(sizes[i] for _, i in flat(packs)) > (1 - waste) * seq_len * len(packs)


def test_a_step_is_the_same_on_any_number_of_ranks():
    source = source_of(np.random.default_rng(0).integers(1, 128, 60))

    def steps(ranks):
        by_rank = (steps_of(Packer([source], 128, 0, 1), tiny_args("run"), 6, r, ranks) for r in range(ranks))
        return [
            (parts[0].count, sorted(token for step in parts for batch in step.batches for token in batch.x))
            for parts in zip(*by_rank, strict=True)
        ]

    assert steps(1) == steps(2) == steps(4) and all(count == len(tokens) for count, tokens in steps(1))


def random_family(random, count):
    """Samples that repeat, extend, cut short or part from each other, with any tokens trained."""
    samples = []
    for _ in range(count):
        parent = samples[random.integers(len(samples))] if samples else None
        if parent and random.random() < 0.2:
            samples.append(parent)
            continue
        stem = parent.tokens[: random.integers(len(parent.tokens) + 1)] if parent else []
        fresh = random.integers(3, 6, max(random.choice([0, 1, 12]), 2 - len(stem)))
        tokens = np.concatenate([stem, fresh]).astype(np.int32)[:40]
        trained = random.random(len(tokens)) < 0.5
        trained[[0, -1]] = False, True
        samples.append(Sample(tokens, trained))
    return samples


@pytest.mark.parametrize("seed", range(6, 12))
def test_a_tree_gives_the_loss_and_gradients_of_its_samples_run_alone(seed):
    random = np.random.default_rng(seed)
    family, lora = ["mistral", "qwen3_moe", "smollm3"][seed % 3], LoraArgs(enable=bool(seed % 2))
    model = load_model(family_folder(family), lora, seed % 4 < 2, torch.float32)
    params = [param for param in model.parameters() if param.requires_grad]
    for param in params if lora.enable else []:
        torch.nn.init.normal_(param, std=0.1)
    samples = random_family(random, 14)
    count = sum(sample.trained.sum() for sample in samples)

    wanted = 0
    for sample in samples:
        tokens = torch.tensor(sample.tokens, dtype=torch.long, device=get_device())
        losses = torch.nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:], reduction="none")
        wanted = wanted + losses[torch.tensor(sample.trained[1:])].sum() / count

    batches = plain_batches([[Group([[sample]])] for sample in samples], tiny_args("run", seq_len=64))
    assert max(len(batch.x) for batch in batches) <= 64 and len(batches) < 5
    engine = OwnEngine(model, Parallel(), get_device(), torch.float32)
    got = sum(engine.loss(batch.padded(70) if seed > 8 else batch) for batch in batches) / count
    results = ([loss, *torch.autograd.grad(loss, params)] for loss in (got, wanted))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)

    prefixes = {tuple(s.tokens[:length]) for s in samples for length in range(1, len(s.tokens))}
    assert len(build_batch(samples, share_prefixes=True).x) == len(prefixes)


def test_sharing_never_takes_more_passes_than_packing():
    sizes = np.random.default_rng(1).integers(20, 90, 40)
    source = source_of(sizes)
    packs = [[source.group(i) for _, i in pack] for pack in Packer([source], 100, 0, epochs=1)]
    assert len(plain_batches(packs, tiny_args("run", seq_len=100))) == len(packs)


def test_sharing_changes_the_cost_of_a_run_and_nothing_else(tmp_path, capsys):
    """In file order, rank 0's two packs merge into one tree and rank 1's cannot."""
    asks = [f"{'The rules. ' * 7}{i}" if i % 2 == 0 else chr(65 + i) * 90 for i in range(8)]
    data = write_chats(tmp_path / "train.jsonl", [(ask, f"Answer {i}") for i, ask in enumerate(asks)])
    settings = {
        "data.instruct_data": data,
        "data.instruct.shuffle": False,
        "packs_per_step": 4,
        "optim.eps": 1e-4,
    }
    kinds = {"lora": settings, "full": settings | {"lora.enable": False}}
    train_on_ranks(2, [tiny_args(tmp_path / kind, kinds[kind]) for kind in kinds])
    for kind in kinds:
        unshared = run_training(
            tiny_args(tmp_path / f"{kind}-off", kinds[kind] | {"data.share_prefixes": False})
        )
        assert_same_run(tmp_path / kind, unshared, 1e-5)
        tokens = read_metrics(unshared, "tokens")
        assert read_metrics(unshared, "computed_tokens") == tokens == read_metrics(tmp_path / kind, "tokens")
        assert read_metrics(tmp_path / kind, "computed_tokens")[0] < 0.85 * tokens[0]

    check(TINY_CONFIG, gpu_gib=24, run_dir=tmp_path / "new", **{"data.instruct_data": data})
    report = capsys.readouterr().out
    assert "1.00 times fewer tokens" in report and "On a GPU of 24 GiB, in float32" in report
