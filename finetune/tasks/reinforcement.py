"""A language model that learns from its own answers, as rewards or a teacher judge them.

A step samples with the current weights, and gives each sampled token an advantage. The batch gets one update,
so the policy gradient is that of the cross-entropy, with the advantages as the tokens' weights.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.data.batches import batch_with_entries, build_batch, cut_groups, samples_of
from finetune.data.source import Source
from finetune.data.types import Group, PromptRow, Sample, make_sample
from finetune.engine.base import Engine
from finetune.engine.sampler import Answer, Sampling, answer_all
from finetune.errors import Halted
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step
from finetune.run.record import REWARD_CODE, TEACHER
from finetune.tasks.graders import WHOLE_REPLY_REWARDS
from finetune.tasks.inputs import Inputs
from finetune.tasks.rewards import Rewards
from finetune.tasks.supervised import LanguageTask
from finetune.vision.pictures import IMAGE_MARK

logger = logging.getLogger(__name__)

STD_FLOOR = 1e-4  # added to a group's standard deviation, as in TRL
MOST_FLAT_STEPS = 20  # the run stops after so many steps in a row in which every group is flat
EVAL_ANSWERS = 256  # a small eval set gets several answers to each prompt, up to about this total
UNKNOWN_LOG_PROB = -30.0  # the teacher's, for a spare row of the student's head that the teacher lacks
SHOWN_CHARS = 1000

LoadTeacher = Callable[[], tuple[Engine, str]]  # gives the model, and a hash of its weights


@dataclass(frozen=True)
class Progress(Position):
    flat_steps: int = 0  # how many of the latest steps had only flat groups


@dataclass
class Rollout(Group):
    """A prompt and one distinct answer. Each array has a value for each of the answer's tokens."""

    copies: int  # how many of the prompt's answers are this one
    log_probs: np.ndarray  # the sampler's
    advantages: np.ndarray  # summed over the copies


@dataclass
class RolloutBatch(Batch):
    sampled_loss: float = 0  # what the batch's loss is by the sampler's log-probabilities


def group_advantages(rewards: np.ndarray, is_scaled: bool) -> np.ndarray:
    """[prompts, samples]: each reward less its group's mean. A NaN, for no reward, has no part and gets 0."""
    known = np.ma.masked_invalid(rewards)
    advantages = known - known.mean(axis=1, keepdims=True)
    if is_scaled:
        advantages /= known.std(axis=1, ddof=1, keepdims=True) + STD_FLOOR
    # Equal rewards give exactly 0, which their rounded mean may not.
    is_flat = known.max(axis=1, keepdims=True) == known.min(axis=1, keepdims=True)
    return np.where(is_flat.filled(True), 0, advantages.filled(0))


class ReinforcementTask(LanguageTask):
    has_perplexity = False
    metrics = ("sampler_gap",)

    def __init__(
        self, args: TrainArgs, inputs: Inputs, parallel: Parallel, load_teacher: LoadTeacher | None
    ) -> None:
        self.settings = settings = args.reinforcement
        with fail_on_all_ranks():
            answers = settings.prompts * settings.samples
            self.rewards = Rewards(settings.rewards, settings.weights, settings.timeout, at_once=answers)
        self.teacher: Engine | None = None
        self.teacher_fingerprint = ""
        if load_teacher:  # first, so that the student's memory plan sees what is left of a card
            self.teacher, self.teacher_fingerprint = load_teacher()
        super().__init__(args, inputs, parallel)
        self.rewards.columns = inputs.datasets.column_names
        self.idle_batch = RolloutBatch(**vars(self.idle_batch))
        self.evaluates = bool(settings.beta)
        self.steps_done = 0
        self.plan.replies["max_tokens"] = settings.max_tokens
        if WHOLE_REPLY_REWARDS.isdisjoint(settings.rewards):  # the answers need not be like the replies
            self.plan.replies |= {"labels": {}, "is_json": False}

    def work_in_a_step(self) -> tuple[int, str]:
        return self.settings.prompts, "prompt"

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | {
            REWARD_CODE: self.rewards.fingerprint,
            TEACHER: self.teacher_fingerprint,
        }

    def first_batches(self) -> Iterator[Batch]:
        source = self.inputs.datasets.train[0]
        return (build_batch([source.sample(index)], False) for index in cycle(range(len(source.rows))))

    # --- Steps

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Progress:
        position = super().seek(steps_done, saved, same_data)
        self.steps_done, self.rewards.max_steps = steps_done, self.plan.total_steps
        return Progress(**vars(position), flat_steps=(saved or {}).get("flat_steps", 0))

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        packer = self.train_packer(start)
        flat_steps = start.flat_steps if isinstance(start, Progress) else 0
        for pack in packer:
            number = self.steps_done + 1
            prompts = [(packer.sources[source], index) for source, index in pack]
            rollouts, step = self._sample(prompts, self.settings.samples, number)
            is_flat = step.measured.get("flat_groups") == 1 and not self.teacher
            flat_steps = flat_steps + 1 if is_flat else 0
            step.is_last = self._is_stalled(flat_steps, number, step.answers)
            step.batches = [self._batch_of(part) for part in self._cut(rollouts, self.engine)]
            step.epochs_done = packer.epochs_done
            step.position = Progress(**vars(packer.position), flat_steps=flat_steps)
            self.steps_done = number
            yield self.evened(step)

    def eval_steps(self) -> Iterator[Step]:
        sources = self.inputs.datasets.eval
        prompts = [(source, index) for source in sources for index in range(len(source.rows))]
        samples = int(np.clip(EVAL_ANSWERS // len(prompts), 1, self.settings.samples))
        # Every evaluation has the same draws, so that chance has less say in which checkpoint is best.
        yield self._sample(prompts, samples, number=0)[1]

    def _is_stalled(self, flat_steps: int, number: int, shown: list[dict[str, Any]]) -> bool:
        """Whether to stop for lack of a signal. That is an error only if the run has never had one."""
        is_long = flat_steps > 0 and flat_steps % MOST_FLAT_STEPS == 0
        if not (is_long or flat_steps == self.plan.total_steps):
            return False
        why = (
            f"For {flat_steps} step(s), all answers to a prompt got the same reward, which teaches nothing. "
            "Either all are right, or the model never finds a better one. In that case give partial rewards "
            "or easier prompts, or train on examples first. If answers are cut off, raise "
            "`reinforcement.max_tokens`. The last step had:"
        )
        for row in shown:
            cut_off = " (cut off)" if row["finish"] != "stop" else ""
            why += f"\n  {row['prompt'][-200:]!r} -> {row['answer'][:200]!r}{cut_off}: reward {row['reward']}"
        if is_long and flat_steps == number:
            raise Halted(f"The run has learnt nothing. {why}")
        logger.warning(f"The run ends at step {number}. {why}")
        return True

    # --- From prompts to answers, and their advantages

    def _sample(
        self, prompts: list[tuple[Source, int]], samples: int, number: int
    ) -> tuple[list[Rollout], Step]:
        """Answers the prompts. Returns this rank's rollouts that have a signal, and a step to fill."""
        settings = self.settings
        rows = [source.prompt(index) for source, index in prompts]
        seed = int(np.random.SeedSequence([self.args.seed, number]).generate_state(1)[0])
        sampling = Sampling(max_tokens=settings.max_tokens, temperature=1.0, seed=seed, n=samples)
        answers = answer_all(
            self.engine, [row.tokens for row in rows], self.inputs.tokenizer.stop_ids, sampling
        )
        count = sum(len(answer.ids) for answer in answers)

        places = ["{}, line {}".format(*source.place(index)) for source, index in prompts]
        rewards, measured = self._score(rows, answers, places)
        advantages = group_advantages(rewards.reshape(-1, samples), is_scaled=settings.loss != "dr_grpo")
        if settings.rewards and samples > 1:
            measured["flat_groups"] = float(np.mean(~advantages.any(axis=1)))
        rollouts = self._own_rollouts(rows, answers, advantages)
        if self.teacher:
            measured["teacher_kl"] = self._pull_towards(self.teacher, rollouts, 1) / count
        if settings.beta:
            with self.other_weights():
                measured["kl"] = self._pull_towards(self.engine, rollouts, settings.beta) / count
        mean_length = count / len(answers)
        for rollout in rollouts:  # the loop divides by all the answers' tokens, which is `dapo`
            lengths = {"dapo": mean_length, "grpo": len(rollout.log_probs), "dr_grpo": settings.max_tokens}
            rollout.advantages *= mean_length / lengths[settings.loss]

        measured = {
            "loss": measured.get("teacher_kl", 0) - measured.get("reward", 0),
            **measured,
            "answer_tokens": mean_length,
            "entropy": -sum(sum(answer.log_probs) for answer in answers) / count,  # estimated from the draws
            "cut_off": sum(answer.finish != "stop" for answer in answers) / len(answers),
        }
        tokens = samples * sum(len(row.tokens) - 1 for row in rows) + count
        step = Step(
            [], count, tokens, 0, Position(), measured=measured, answers=self._shown(rows, answers, rewards)
        )
        return [rollout for rollout in rollouts if rollout.advantages.any()], step

    def _score(
        self, rows: list[PromptRow], answers: list[Answer], places: list[str]
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Each answer's total reward, or NaN if it has none, and the means to log."""
        if not self.settings.rewards:
            return np.full(len(answers), np.nan), {}
        scores = self.rewards.score(rows, answers, self.inputs.tokenizer, places, self.steps_done)
        values = {"reward": self.rewards.total(scores)}
        values |= {f"reward_{name}": each for name, each in zip(self.rewards.names, scores.T, strict=True)}
        values |= {f"logged_{name}": np.array(each) for name, each in self.rewards.logged.items()}
        return values["reward"], {name: _mean(each) for name, each in values.items()}

    def _own_rollouts(
        self, rows: list[PromptRow], answers: list[Answer], advantages: np.ndarray
    ) -> list[Rollout]:
        """This rank's share of the groups. A flat one is left out, unless a teacher or the KL needs it."""
        needs_all = bool(self.teacher or self.settings.beta)
        live = np.flatnonzero(advantages.any(axis=1) | needs_all)
        own = set(live[self.parallel.data_rank :: self.parallel.data_ranks].tolist())
        rollouts: dict[tuple[int, ...], Rollout] = {}
        for answer, advantage in zip(answers, advantages.flat, strict=True):
            if answer.number not in own:
                continue
            key = (answer.number, *answer.ids)
            if key not in rollouts:
                prompt = rows[answer.number].tokens
                tokens = np.array(prompt + answer.ids, np.int64)
                sample = make_sample(tokens, [(len(prompt), len(tokens))])
                rollouts[key] = Rollout([[sample]], 0, np.array(answer.log_probs), np.zeros(len(answer.ids)))
            rollouts[key].copies += 1
            rollouts[key].advantages += advantage
        return list(rollouts.values())

    def _shown(
        self, rows: list[PromptRow], answers: list[Answer], rewards: np.ndarray
    ) -> list[dict[str, Any]]:
        """The step's best and worst answers, for the report."""
        order = np.argsort(-rewards, kind="stable")
        prompts = [row.messages[-1]["content"].replace(IMAGE_MARK, "<image>") for row in rows]
        return [
            {
                "prompt": prompts[answers[index].number][-SHOWN_CHARS:],
                "answer": self.inputs.tokenizer.decode(answers[index].tokens)[:SHOWN_CHARS],
                "reward": None if np.isnan(rewards[index]) else float(rewards[index]),
                "finish": answers[index].finish,
            }
            for index in dict.fromkeys(order[[0, -1]].tolist())
        ]

    @torch.no_grad()
    def _pull_towards(self, other: Engine, rollouts: list[Rollout], weight: float) -> float:
        """Adds `weight` x (other's log-probability - the sampler's) to each token's advantage.

        That gives the gradient of the KL from the student to `other`. Returns the KL's sum over all ranks.
        """
        parts = self._cut(rollouts, other)
        if other is self.engine:  # a sharded model's passes gather weights, so all ranks must make as many
            for _ in range(max(from_all_ranks(len(parts))) - len(parts)):
                other.log_probs(self.idle_batch)
        total = 0.0
        for part in parts:
            samples = [_known_to(other, sample) for sample in samples_of(part)]
            batch, entries = batch_with_entries(samples, self._shares(other))
            log_probs = other.log_probs(batch).cpu().numpy()
            for rollout, own in zip(part, entries, strict=True):
                is_known = rollout.samples[0].tokens[-len(own) :] < other.args.vocab_size
                gaps = np.where(is_known, log_probs[own], UNKNOWN_LOG_PROB) - rollout.log_probs
                rollout.advantages += weight * rollout.copies * gaps
                total -= rollout.copies * gaps.sum()
        return sum(from_all_ranks(total)) / self.parallel.degrees.tp

    # --- Passes

    def _shares(self, engine: Engine) -> bool:
        return engine.shares_prefixes and self.args.data.share_prefixes

    def _cut(self, rollouts: list[Rollout], engine: Engine) -> list[list[Rollout]]:
        parts = cut_groups(rollouts, self.args.batch_size * self.args.seq_len, self._shares(engine))
        return cast(list[list[Rollout]], parts)

    def _batch_of(self, rollouts: list[Rollout]) -> RolloutBatch:
        batch, entries = batch_with_entries(samples_of(rollouts), self._shares(self.engine))
        advantages = np.concatenate([rollout.advantages for rollout in rollouts])
        batch.loss_weights = np.bincount(np.concatenate(entries), advantages).astype(np.float32)
        sampled_loss = -advantages @ np.concatenate([rollout.log_probs for rollout in rollouts])
        return RolloutBatch(**vars(batch), sampled_loss=float(sampled_loss))

    def backward(self, batch: RolloutBatch, factor: Tensor) -> Tensor:
        """The loss's value shows no progress, so this returns only how far the sampler's differs from it."""
        return self.engine.backward(batch, factor) - batch.sampled_loss / self.parallel.degrees.tp


def _known_to(engine: Engine, sample: Sample) -> Sample:
    """Replaces any sampled id that `engine` has no row for: a spare row of a student's larger head."""
    is_unknown = sample.trained & (sample.tokens >= engine.args.vocab_size)
    return Sample(np.where(is_unknown, 0, sample.tokens), sample.trained)


def _mean(values: np.ndarray) -> float:
    """The mean of the values that are not NaN, or else NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan
