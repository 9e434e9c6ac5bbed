"""The built-in rewards, how a user's function is called, and what happens when it fails."""

import asyncio
import math
import re
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from finetune.args import BUILT_IN_REWARDS
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import PromptRow
from finetune.engine.sampler import Answer
from finetune.errors import Halted, UserError
from finetune.tasks.graders import REWARDS
from finetune.tasks.reinforcement import group_advantages
from finetune.tasks.reward_code import naming
from finetune.tasks.rewards import Rewards
from tests.test_utils import MODEL_PATH

TOKENIZER = load_tokenizer(MODEL_PATH)
STOP = TOKENIZER.stop_ids[0]
CALL = '<tool_call>{{"name": "f", "arguments": {}}}</tool_call>'.format


def row_of(text="Hi", expected=None, is_text=False, tools=(), **columns):
    return PromptRow([5], [{"role": "user", "content": text}], is_text, expected, columns, list(tools))


def answer_of(text, number=0, finish="stop"):
    tokens = TOKENIZER.vocabulary.encode(text).tolist()
    return Answer(number, tokens, finish, stop=STOP if finish == "stop" else None)


def scores(rewards, rows, answers, **options):
    with naming(rewards) as names:
        places = [f"rows.jsonl, line {number + 1}" for number in range(len(rows))]
        return Rewards(names, **options).score(rows, answers, TOKENIZER, places, step=7)


BUILT_IN = [
    ("label", "Late  Delivery", "late delivery", 1),
    ("label", "<think>billing</think>refund", "refund", 1),
    ("label", "refund, or billing", "refund", 0),
    ("json", '{"b": 2, "a": 1.0}', '{"a": 1, "b": 2}', 1),
    ("json", '{"a": 1, "b": 3}', '{"a": 1, "b": 2}', 1 / 2),
    ("json", '{"a": 1, "b": 2, "c": 3}', '{"a": 1, "b": 2}', 2 / 3),
    ("json", '{"a": 1', '{"a": 1}', 0),
    ("tool_call", CALL('{"y": 2, "x": 1}'), CALL('{"x": 1, "y": 2}'), 1),
    ("tool_call", CALL('{"x": 1, "y": 3}'), CALL('{"x": 1, "y": 2}'), 0),
    ("number", "3 + 4 makes $1,200.00.", "3 x 400 = <<3*400=1200>>1200\n#### 1200", 1),
    ("number", "It is 12, not 13", "12", 0),
    ("number", "It is -5", "5", 0),
    ("number", "From 3-5", "5", 1),
    ("number", "So .75", "3/4", 1),
    ("number", "1/2", "3/2", 0),
    ("number", "1/0", "1", 0),
    ("number", "9" * 5000, "9", 0),
    ("number", "<think>7</think>No idea", "7", 0),
]


def test_built_in_rewards():
    assert tuple(REWARDS) == BUILT_IN_REWARDS
    for name, text, expected, wanted in BUILT_IN:
        names = [name] if name == "number" else [name, "match"]
        answers = [answer_of(text), answer_of(text, finish="length")]
        got = scores(names, [row_of(expected=expected)], answers)
        assert got.tolist() == [[wanted] * len(names), [0] * len(names)], (name, text)
    with pytest.raises(
        Halted, match="`number` failed on rows.jsonl, line 2: the expected reply has no number"
    ):
        scores("number", [row_of(expected="1"), row_of(expected="one")], [answer_of("1"), answer_of("1", 1)])


def test_a_function_gets_what_trl_gives():
    got = {}

    def spy(prompts, completions, **others):
        got.update(others, prompts=prompts, completions=completions)
        others["tags"][0].append("changed")
        return torch.ones(len(prompts))

    tool = {"type": "function", "function": {"name": "f"}}
    rows = [
        row_of("A", "yes", is_text=True, tags=["x"], completion="yes"),
        row_of("B", tools=[tool], level=2),
    ]
    answers = [answer_of("one<|im_start|>"), answer_of("two", finish="length"), answer_of(CALL("{}"), 1)]
    scores(spy, rows, answers)
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    assert got["prompts"] == ["A", "A", [{"role": "user", "content": "B"}]]
    assert got["completions"] == [
        "one",
        "two",
        [{"role": "assistant", "content": CALL("{}"), "tool_calls": [call]}],
    ]
    assert got["completion_ids"][:2] == [[*answers[0].tokens, STOP], answers[1].tokens]
    assert got["level"] == [None, None, 2] and got["expected"] == ["yes", "yes", None]
    assert got["tags"][1:] == [["x"], None] and rows[0].columns["tags"] == ["x"]
    assert "completion" not in got and got["trainer_state"].global_step == 7


def test_trls_own_rewards():
    answers = [answer_of("<think>a</think>b"), answer_of("abc")]
    rewards = ["trl.rewards:think_format_reward", get_soft_overlong_punishment(8, 8), think_format_reward]
    assert scores(rewards, [row_of()], answers).tolist() == [[1, -1, 1], [0, -0.5, 0]]


def test_async_functions_run_together_even_in_a_notebook():
    started = asyncio.Event()

    async def waits(prompts):
        await started.wait()
        return [1]

    class Starts:
        async def __call__(self, prompts):
            started.set()
            return [None]

    async def cell():
        return scores([waits, Starts()], [row_of()], [answer_of("a")], timeout=5)

    np.testing.assert_equal(asyncio.run(cell()), [[1, np.nan]])


def test_a_function_may_set_an_alarm_of_its_own():
    def like_math_verify(prompts):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return [1]

    assert scores(like_math_verify, [row_of()], [answer_of("a")]).tolist() == [[1]]


def swallowing():
    try:
        time.sleep(30)
    except Exception:
        return 0
    finally:
        time.sleep(30)  # as a pool of threads waits for its workers


FAULTS = {
    r"it raised ZeroDivisionError: division by zero, from line \d+ of test_rewards.py": lambda: 1 / 0,
    "it raised SystemExit": sys.exit,
    "it gave nan": lambda: math.nan,
    "it gave inf": lambda: math.inf,
    "it gave 'good'": lambda: "good",
    "it took over 0.2 s": swallowing,
    "it took over 0.2 s. Make": lambda: re.match("(a+)+$", "a" * 50 + "b"),  # which lets no thread run
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_failure_names_the_function_and_the_row(message):
    def fragile(level):
        return [FAULTS[message]() if each == 2 else 1 for each in level]

    rows = [row_of(level=level) for level in (1, 2, 3)]
    answers = [answer_of("a", number) for number in (0, 0, 1, 1, 2, 2)]
    began = time.monotonic()
    with pytest.raises(Halted, match=f"The reward `fragile` failed on rows.jsonl, line 2: {message}"):
        scores(fragile, rows, answers, timeout=0.2 if "took" in message else 60)
    assert time.monotonic() - began < 20
    assert (
        signal.getitimer(signal.ITIMER_PROF) == (0, 0) and signal.getsignal(signal.SIGPROF) == signal.SIG_DFL
    )


def test_other_failures():
    async def hangs(prompts):
        await asyncio.sleep(30)

    async def blocks(prompts):
        time.sleep(2 * ("slow" in str(prompts)))
        return [1] * len(prompts)

    with pytest.raises(Halted, match="line 2: it took over"):
        scores(blocks, [row_of(), row_of("slow")], [answer_of("a"), answer_of("b", 1)], timeout=0.5)

    failures = {
        "line 1: it took over": hangs,
        "2 rows together, the first of which is rows.jsonl, line 1: it gave 1 values for 2": lambda prompts: [
            1
        ],
        "it gave 1.0, and not a list": lambda prompts: 1.0,
        "it takes `solution`, which is not among expected, level, prompts": lambda solution, **_: solution,
    }
    for message, reward in failures.items():
        with pytest.raises(Halted, match=message):
            scores(
                reward,
                [row_of(level=1)] * 2,
                [answer_of("a"), answer_of("b", 1)],
                timeout=0.2 if reward is hangs else 60,
            )


def test_names_that_are_refused(tmp_path):
    (tmp_path / "broken.py").write_text("def f(:")
    (tmp_path / "fine.py").write_text("f = 1")
    refusals = {
        "mach": "Did you mean `match`",
        f"{tmp_path}/gone.py:f": "is not a file",
        f"{tmp_path}/broken.py:f": r"cannot be imported \(SyntaxError.*line 1",
        f"{tmp_path}/fine.py:f": "has no such function",
        "no_such_module:f": "cannot be imported",
        "is_right#0123456789ab": "was passed to `fit`",
    }
    for name, message in refusals.items():
        with pytest.raises(UserError, match=message):
            Rewards([name])


SCRIPT = """
import re, types
CONFIG, LOG = types.SimpleNamespace(sign=+7), []
WORDS, PATTERN, calls = {"red", "blue", "green"}, re.compile("a+"), 0
def helper(text): return text in WORDS and text not in {"x", "y", "z"}
class Judge:
    def __init__(self): self.limit = 5
    def fits(self, text): return len(text) < self.limit
JUDGE = Judge()
def make(bonus):
    def is_right(completions, scale=1):
        global calls
        calls += 1
        LOG.append(CONFIG.sign)
        return [scale * helper(c) + bonus + JUDGE.fits(c) + bool(PATTERN.match(c)) for c in completions]
    return is_right
reward = make(0.5)
"""


def name_in(script, calls=0):
    namespace = {"__name__": "__main__"}
    exec(script, namespace)
    for _ in range(calls):
        namespace["reward"](["red"])
    with naming(namespace["reward"]) as (name,):
        return name


def test_a_function_is_named_by_what_decides_its_result():
    name = name_in(SCRIPT)
    assert re.fullmatch("is_right#[0-9a-f]{12}", name)
    assert name_in("# a comment\n" + SCRIPT, calls=2) == name
    edits = [
        ("+7", "-7"),
        ("red", "pink"),
        ("a+", "b+"),
        ("not in", "in"),
        ("= 5", "= 6"),
        ("<", ">"),
        ("=1", "=2"),
        ("0.5", "1"),
    ]
    assert len({name, *(name_in(SCRIPT.replace(*edit)) for edit in edits)}) == len(edits) + 1
    with naming([partial(think_format_reward, x=1), partial(think_format_reward, x=2)]) as names:
        assert names[0] != names[1] and Rewards(names).names == [
            "think_format_reward",
            "think_format_reward_2",
        ]


@pytest.mark.slow
def test_a_function_has_its_name_in_another_process():
    program = (
        SCRIPT + "from finetune.tasks.reward_code import naming\nwith naming(reward) as names: print(*names)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == name_in(SCRIPT)


def test_advantages_of_equal_and_missing_rewards():
    rewards = np.array([[0.1] * 3, [np.nan] * 3, [np.nan, 1, np.nan], [1, np.nan, 3]])
    assert group_advantages(rewards, is_scaled=False).tolist() == [[0] * 3] * 3 + [[-1, 0, 1]]
    scaled = group_advantages(rewards, is_scaled=True)
    assert not scaled[:3].any() and scaled[3, 2] == pytest.approx(1 / (2**0.5 + 1e-4))
