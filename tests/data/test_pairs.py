"""Preference data, from files to batches. All rows are model-written."""

import json
import random
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from finetune.args import PreferenceArgs, TrainArgs
from finetune.commands.check import check
from finetune.data.args import DataArgs
from finetune.data.batches import steps_of
from finetune.data.dataset import load_datasets
from finetune.data.forms.preferences import is_pair
from finetune.data.packing import Packer
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import unshared_size
from finetune.engine.fallback import in_rows
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from finetune.tasks.preference import make_pair_batches, pair_batches
from tests.data.test_support import chat, load_file, tokenizer, write
from tests.family_tokenizers import write_family_tokenizer
from tests.test_utils import REPO, TINY_CONFIG
from tests.tiny_chats import RAIN, TOOLS, TURNS, calls, reply, result, user

END = "<|im_end|>"
PLAIN = {"prompt": "Capital?", "chosen": "Lima", "rejected": "Quito"}
GOOD, BAD = (chat("Capital?", answer)["messages"] for answer in ("Lima", "Quito"))


def pair_args(folder, content, name="pairs.jsonl", seq_len=2048, loss="dpo", **data):
    data = DataArgs(instruct_data=write(folder / name, content), **data)
    return TrainArgs(data, cache_dir=str(folder / ".cache"), seq_len=seq_len, preference=PreferenceArgs(loss))


def load(folder, content, using=None, **settings):
    return load_datasets(pair_args(folder, content, **settings), using or tokenizer())


def pairs_of(source):
    return [source.group(index) for index in range(len(source.sizes))]


def answers_of(pair, using=None):
    decode = (using or tokenizer()).decode
    return ["".join(decode(tokens[trained]) for tokens, trained in side) for side in pair.answers]


def test_the_manuals_examples(tmp_path):
    examples = re.search(r"```jsonl\n(.*?)```", (REPO / "docs/preference.md").read_text(), re.DOTALL)[1]
    [source] = load(tmp_path, examples).train
    assert [answers_of(pair) for pair in pairs_of(source)] == [["Lima" + END, "Quito" + END]] * 8
    assert all(is_pair(json.loads(line), {}) for line in examples.splitlines())


def test_every_form_gives_the_same_pair_and_the_same_prompt(tmp_path):
    forms = [
        PLAIN,
        {"system": "", "question": "Capital?", "chosen": "Lima", "rejected": "Quito"},
        PLAIN | {"output": "Cusco", "reasoning": "The first is right.", "label": 0},
        {"prompt": "Capital?", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8},
        {"chosen": GOOD, "rejected": BAD, "messages": GOOD},
        {"chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
        {"messages": GOOD[:1], "chosen": "Lima", "rejected": BAD[1]},
        {"prompt": "\n\nHuman: Capital?\n\nAssistant:", "chosen": " Lima", "rejected": " Quito"},
        {"Prompt": "Capital?", "Rejected Response": "Quito", "chosenResponse": "Lima", "chosen": None},
    ]
    datasets = load(tmp_path, forms)
    assert len({pair.id for pair in pairs_of(datasets.train[0])}) == 1
    assert len(datasets.train[0].rows) == len(forms)
    assert "`output` is not used" in datasets.summary() and "`reasoning` is not used" in datasets.summary()

    write(tmp_path / "asked.jsonl", [*forms, PLAIN | {"rejected": ""}, PLAIN | {"rejected": "Lima"}])
    prompts = PromptEncoder(tokenizer(), "", []).of_source(str(tmp_path / "asked.jsonl"), DataArgs())
    assert [prompt.tokens for prompt in prompts] == [tokenizer().encode_prompt(GOOD[:1])] * (len(forms) + 2)

    columns = {"prompt": "Frage", "chosen": "Gut", "rejected": "Schlecht"}
    [table] = load(tmp_path, "Schlecht;Frage;Gut\nQuito;Capital?;Lima\n", name="a.csv", columns=columns).train
    assert table.group(0).id == datasets.train[0].group(0).id


def test_the_system_prompt_and_the_template_reach_both_sides_and_move_no_row(tmp_path):
    whole = {"prompt": "Capital?", "chosen": GOOD, "rejected": BAD}
    [worded] = load(tmp_path, [PLAIN, whole], system="Be brief.", prompt_template="Say: {prompt}").train
    spelt_out = [row | {"system": "Be brief."} for row in (PLAIN | {"prompt": "Say: Capital?"}, PLAIN)]
    [expected] = load(tmp_path, spelt_out).train
    assert [pair.id for pair in pairs_of(worded)] == [pair.id for pair in pairs_of(expected)]
    assert worded.rows["content"][0] == load(tmp_path, [PLAIN]).train[0].rows["content"][0]


@pytest.mark.parametrize("family", ["qwen2_5", "gemma3"])
def test_the_tokens_are_those_of_transformers_up_to_the_end_token(tmp_path, family):
    from transformers import AutoTokenizer

    folder = write_family_tokenizer(tmp_path / family, family)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    sides = {"chosen": TURNS, "rejected": [*TURNS[:3], reply("The Nile.")]}
    pair = load(tmp_path, [sides], ours).train[0].group(0)
    prompt = theirs.apply_chat_template(TURNS[:3], add_generation_prompt=True)["input_ids"]
    for [(tokens, trained)], messages in zip(pair.answers, sides.values(), strict=True):
        whole = theirs.apply_chat_template(messages)["input_ids"]
        assert tokens[~trained].tolist() == prompt
        assert tokens.tolist() == whole[: whole.index(ours.stop_ids[0], len(prompt)) + 1]


def test_tools_and_reasoning_in_a_format_that_splits_a_side(tmp_path):
    qwen3 = load_tokenizer(write_family_tokenizer(tmp_path / "qwen3", "qwen3"))
    chosen = [*TURNS[:2], *RAIN, user("Sure?"), reply("Quite.", reasoning_content="It rains.")]
    rejected = [*TURNS[:2], RAIN[0], reply("No idea.")]
    rows = [{"chosen": chosen, "rejected": rejected, "tools": TOOLS}]
    args = pair_args(tmp_path, rows, seq_len=4096)
    sources = load_datasets(args, qwen3).train
    pair = sources[0].group(0)
    good, bad = answers_of(pair, qwen3)
    assert len(pair.answers[0]) > 1
    assert all(text in good for text in ("Zürich", "Take a coat.", "It rains.", "Quite."))
    assert "No idea." in bad
    assert not any(text in good + bad for text in ("Paris", "wet outside", "Sure?"))
    [batch] = pair_batches(sources, args, can_share=True)
    assert len(batch.x) == sources[0].sizes[0]
    assert sides_of(batch) == [predictions_of(side) for side in pair.answers]


def test_a_call_that_both_sides_make_is_part_of_the_prompt(tmp_path):
    rejected = [RAIN[0], calls("b"), result("b", "wet outside"), reply("Go bare.")]
    pair = load(tmp_path, [{"chosen": RAIN, "rejected": rejected, "tools": TOOLS}]).train[0].group(0)
    assert answers_of(pair) == ["Take a coat." + END, "Go bare." + END]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (chat("Capital?", "Lima"), {}, "For supervised data, remove `preference.loss`"),
        ({"prompt": "Q", "completion": "A", "chosen": "yes", "rejected": "no"}, {}, "hold no answers"),
        (PLAIN | {"rejected": " "}, {}, "The rejected answer is empty"),
        (PLAIN | {"chosen_response": "Cusco"}, {}, "Two fields could be the chosen"),
        ({"chosen": "Lima", "rejected": "Quito"}, {}, "The row has no prompt"),
        ({"ask": "Capital?", "chosen": "Lima", "rejected": "Quito"}, {}, "--data.columns.prompt NAME"),
        ({"chosen": GOOD, "rejected": chat("River?", "Quito")["messages"]}, {}, "part before an answer"),
        ({"prompt": "Other?", "chosen": GOOD, "rejected": BAD}, {}, "does not hold the row's prompt"),
        ({"chosen": TURNS, "rejected": TURNS[:2]}, {}, "only carries the other on"),
        ({"prompt": "Q", "good": "A", "rejected": "B"}, {"columns": {"chosen": "god"}}, "  good "),
        (PLAIN, {"columns": {"chosen": "better"}}, "which no row uses"),
        (PLAIN, {"columns": {"completion": "chosen"}}, "For pairs, name `chosen` and `rejected`"),
        (PLAIN, {"seq_len": 12, "too_long": "stop"}, "in the prompt and both answers"),
    ],
)
def test_refusals(tmp_path, row, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(tmp_path, [row], **settings)


def test_without_the_setting_the_refusal_names_it(tmp_path):
    with pytest.raises(UserError, match=r"set `preference.loss`.*`data.columns.completion`"):
        load_file(tmp_path, [PLAIN])
    with pytest.raises(UserError, match="needs `preference.loss`"):
        load_file(tmp_path, [PLAIN], columns={"chosen": "chosen"})


def test_long_and_identical_pairs(tmp_path):
    rows = [
        PLAIN,
        PLAIN | {"rejected": "Lima "},
        PLAIN | {"chosen": "x" * 99},
        PLAIN | {"chosen": "x" * 99, "rejected": "y" * 99},
        PLAIN | {"chosen": "x" * 99 + "1", "rejected": "x" * 99 + "2"},
        PLAIN | {"prompt": "x" * 99},
    ]
    prompt = len(tokenizer().encode_prompt(GOOD[:1]))
    fitting = prompt + len("Lima") + len("Quito")
    assert load(tmp_path, rows[:3], seq_len=fitting, too_long="drop").train[0].sizes.tolist() == [fitting]

    datasets = load(tmp_path, rows, seq_len=prompt + 20, too_long="truncate")
    [source] = datasets.train
    shortened = [["x" * 16, "Quito" + END], ["x" * 11, "y" * 11]]
    assert [answers_of(pair) for pair in pairs_of(source)[1:]] == shortened
    assert source.targets.tolist() == [11, 22, 22]
    for line in (r"left out \(line 2\).*identical", r"dropped \(line 5\).*identical", r"dropped \(line 6\)"):
        assert re.search(line, datasets.summary())


def random_pairs(count):
    """With common prompts, answers that start alike, and duplicates."""
    draw = random.Random(0)

    def text(most):
        return "".join(draw.choices("ab", k=draw.randint(1, most)))

    prompts = [text(70) for _ in range(count // 4)]
    rows = [
        {"prompt": draw.choice(prompts), "chosen": text(20), "rejected": text(20) + "c"} for _ in range(count)
    ]
    return rows + rows[:4]


def test_a_pair_is_held_out_as_one(tmp_path):
    rows = random_pairs(40)
    everything = Counter(pair.id for pair in pairs_of(load(tmp_path, rows).train[0]))
    split = load(tmp_path, rows, eval_fraction=0.3)
    train, held = (Counter(pair.id for pair in pairs_of(source)) for [source] in (split.train, split.eval))
    assert held and not held & train and held + train == everything


def predictions_of(samples):
    """Each trained token with all that precedes it."""
    return [
        tuple(tokens[: end + 1].tolist()) for tokens, trained in samples for end in np.flatnonzero(trained)
    ]


def predictions_in(batch):
    """Read back from the tree: a token's parent is the last one before it with a lower position."""
    paths = [()]
    for token, position in zip(batch.x.tolist(), batch.positions.tolist(), strict=True):
        paths.append((*paths[-1][:position], token))
    return [
        (*paths[row + 1], target)
        for row, target in zip(batch.loss_positions, batch.targets.tolist(), strict=True)
    ]


def sides_of(batch):
    predictions = predictions_in(batch)
    entries = np.split(batch.entries, np.cumsum(batch.lengths)[:-1])
    return [sorted((predictions[entry] for entry in side), key=len) for side in entries]


@pytest.mark.parametrize("loss", ["dpo", "orpo"])
def test_steps_hold_the_same_whole_pairs_however_they_are_cut(tmp_path, loss):
    args = pair_args(tmp_path, random_pairs(40), seq_len=96, loss=loss, too_long="truncate")
    sources = load_datasets(args, tokenizer()).train
    by_id = {pair.id: pair for pair in pairs_of(sources[0])}
    plans, computed = [], []
    for share, batch_size, ranks in [(True, 1, 1), (True, 2, 3), (False, 1, 2), (False, 3, 1)]:
        layout = replace(args, batch_size=batch_size, data=replace(args.data, share_prefixes=share))
        own_steps = [
            steps_of(Packer(sources, 96, 0, 1), layout, 6, rank, ranks, make_pair_batches)
            for rank in range(ranks)
        ]
        plans.append([])
        computed.append(0)
        for steps in zip(*own_steps, strict=True):
            batches = [batch for step in steps for batch in step.batches]
            for batch in batches:
                assert len(batch.x) <= batch_size * 96
                assert_is_right(batch, [by_id[id] for id in batch.ids], loss)
            ids = sorted(id for batch in batches for id in batch.ids)
            tokens = sum(unshared_size(by_id[id].samples) for id in ids)
            assert {step.tokens for step in steps} == {tokens}
            plans[-1].append(ids)
            computed[-1] += sum(len(batch.x) for batch in batches)
    assert all(plan == plans[0] for plan in plans) and sum(map(len, plans[0])) == 44
    assert computed[0] < sources[0].sizes.sum() < computed[-1]
    assert computed[-1] == sum(len(tokens) - 1 for id in sum(plans[0], []) for tokens, _ in by_id[id].samples)


def test_a_model_that_cannot_share_gets_whole_pairs_in_plain_rows(tmp_path):
    args = pair_args(tmp_path, random_pairs(20), seq_len=128)
    sources = load_datasets(args, tokenizer()).train
    by_id = {pair.id: pair for pair in pairs_of(sources[0])}
    [step] = steps_of(Packer(sources, 128, 0, 1), args, 99, 0, 1, partial(make_pair_batches, can_share=False))
    batches = step.batches
    assert sum(len(batch.x) for batch in batches) == step.tokens
    for batch in batches:
        assert_is_right(batch, [by_id[id] for id in batch.ids], "dpo")
        rows = in_rows(batch, packed_width=0)
        assert rows.tokens.size <= 128 or len(batch.ids) == 1
        assert rows.tokens.flat[rows.places].tolist() == batch.x[batch.loss_positions].tolist()


def assert_is_right(batch, pairs, loss):
    assert sides_of(batch) == [predictions_of(side) for pair in pairs for side in pair.answers]
    supervised = [sample for pair in pairs for sample in pair.answers[0]]
    if loss == "orpo":
        supervised = [(tokens, np.arange(len(tokens)) > 0) for tokens, _ in supervised]
    counted = Counter()
    for prediction, count in zip(predictions_in(batch), batch.loss_weights.tolist(), strict=True):
        counted[prediction] += count
    assert counted == Counter(predictions_of(supervised))


def test_check_shows_and_dumps_a_pair(tmp_path, capsys):
    data = {"instruct_data": write(tmp_path / "pairs.jsonl", [PLAIN]), "eval_instruct_data": ""}
    dump = tmp_path / "dump.jsonl"
    check(str(TINY_CONFIG), str(dump), run_dir=str(tmp_path / "run"), data=data, preference={"loss": "dpo"})
    shown = capsys.readouterr().out
    assert re.search(r"Chosen:\n.*\[\[Lima.*Rejected:\n.*\[\[Quito", shown, re.DOTALL)
    assert [json.loads(line)["side"] for line in dump.read_text().splitlines()] == ["chosen", "rejected"]
