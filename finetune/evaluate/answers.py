"""Grades a model's answers to the held-out prompts, and totals the grades."""

import logging
import re
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from finetune.data.forms.images import IMAGE_TAG
from finetune.data.survey import are_few
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.engine.sampler import Answer
from finetune.errors import UserError, require
from finetune.evaluate.held_out import RunData
from finetune.inference.session import Session, Trim
from finetune.monitoring.scores import share
from finetune.run.folder import MAX_MISTAKES
from finetune.tasks.graders import (
    NOT_JSON,
    WHOLE_REPLY_REWARDS,
    Grade,
    Grader,
    Kind,
    Labels,
    are_json,
    are_short,
    fields_of,
    grade_calls,
    grade_json,
)
from finetune.tasks.replies import (
    LLAMA,
    call_format,
    has_unread_reasoning,
    parse_calls,
    sign_of_unread_calls,
    without_thoughts,
)
from finetune.tasks.rewards import Rewards
from finetune.tasks.trained_replies import Reply, count_short_replies, leading_space
from finetune.vision.pictures import thumbnail

logger = logging.getLogger(__name__)

MAX_THUMBNAILS = 4  # for one row
THRESHOLDS = [percent / 100 for percent in (*range(0, 100, 5), 99)]


class GenerationEval:
    """Grades generated answers. `rows` holds each prompt and expected reply; `grade` adds the answers."""

    def __init__(
        self, replies: list[Reply], kind: Kind, data: RunData, rewards: Rewards | None = None
    ) -> None:
        self.replies, self.tokenizer, self.rewards = replies, data.tokenizer, rewards
        has_expected = all(reply.source.row_of(reply.sample)["has_reply"] for reply in replies)
        require(has_expected or kind == "auto", "--kind", "needs an expected reply in every row")
        # Under other rewards, a good answer need not be like the row's reply, if it has one.
        self.compares = (
            not rewards or kind != "auto" or any(name in WHOLE_REPLY_REWARDS for name in rewards.full_names)
        )
        self.trim = Trim(leading_space(self.tokenizer), [])
        self.rows: list[dict[str, Any]] = []
        header, footer = _around_user_turn(self.tokenizer)
        for reply in replies:
            source, line = reply.source.place(reply.sample)
            prompt = _with_image_tags(reply.prompt, self.tokenizer)
            if header:
                prompt = prompt.removesuffix(footer).rpartition(header)[2].removeprefix(" ")
            expected = self.trim(self.tokenizer.decode(reply.tokens))
            self.rows.append({"source": source, "line": line, "prompt": prompt, "expected": expected})
        self.expected = [without_thoughts(row["expected"]) for row in self.rows]
        unread_sign = sign_of_unread_calls(self.tokenizer)
        self.counted_as = [_count_name(text, unread_sign) for text in self.expected]

        self.kind: Kind = "text"
        self.grader: Grader = grade_calls
        has_calls = set(self.counted_as) != {"exact_answers"}
        may_guess = kind == "auto" and self.compares and not has_calls
        if kind == "json" or (may_guess and are_json(self.expected)):
            has_json = any(fields_of(text) is not None for text in self.expected)
            require(has_json, "--kind", "is json, but no reply is a JSON object or list. Remove it")
            self.kind, self.grader = "json", grade_json
        elif kind == "labels" or (may_guess and are_short(self.expected)):
            # A small eval set may never repeat a label, so look at the training replies too.
            self.trained = _trained_labels(data, is_asked_for=kind == "labels")
            labels = self.trained + Counter(self.expected)
            if kind == "labels" or are_few(labels):
                listed = data.args.data.spellings
                self.labels = Labels(labels, kept_apart=labels if "" in listed else listed)
                self.kind, self.grader = "labels", self.labels

    def warn_of_unread_formats(self) -> None:
        if "exact_calls" in self.counted_as and self.compares:
            logger.warning(
                f"The tool calls in {self.counted_as.count('exact_calls')} of the replies cannot be read. "
                "They are compared as text, so calls that differ only in order or spacing count as wrong."
            )
        if has_unread_reasoning(self.tokenizer):
            logger.warning("This model's reasoning cannot be told from its answer, so it is compared too.")

    def grade(self, name: str, answers: list[Answer], session: Session) -> dict[str, Any]:
        """Puts a model's answers in the rows, under its name, and scores them. Call it on every rank."""
        for row, answer in zip(self.rows, answers, strict=True):
            row[name] = session.record_of(answer, self.trim)
        cut_off = sum(answer.finish != "stop" for answer in answers)
        scores: dict[str, Any] = {"cut_off": {"count": cut_off, "of": len(answers)}}
        if self.rewards:
            scores |= self._reward_scores(name, answers, self.rewards)
        return scores | (self._compare(name) if self.compares else {})

    def _reward_scores(self, name: str, answers: list[Answer], rewards: Rewards) -> dict[str, Any]:
        """Each reward's mean. An answer counts as a mistake if its total is not positive, or not the best."""
        prompts = [reply.source.prompt(reply.sample) for reply in self.replies]
        places = [f"{row['source']}, line {row['line']}" for row in self.rows]
        each = rewards.score(prompts, answers, self.tokenizer, places)
        totals = np.ma.masked_invalid(rewards.total(each))  # a masked value is None in a list
        best = totals.max()
        for row, total in zip(self.rows, totals.tolist(), strict=True):
            is_low = total is not None and (total <= 0 or total < best)
            row[name] |= {"reward": total, "mistake": f"reward {total:g}" if is_low else ""}
        means = np.ma.masked_invalid(np.column_stack([totals.filled(np.nan), each])).mean(axis=0).tolist()
        return {"reward": means[0], "rewards": dict(zip(rewards.names, means[1:], strict=True))}

    def _compare(self, name: str) -> dict[str, Any]:
        """Grades the model's answers against the expected replies."""
        grades = []
        flags: dict[str, list[bool]] = {}
        for row, reply, count in zip(self.rows, self.replies, self.counted_as, strict=True):
            answer = row[name]
            text, prompt = answer["answer"], self.tokenizer.decode(reply.prompt.tolist())
            is_whole = answer["finish"] == "stop"
            grades.append(self.grader(text if is_whole else "", row["expected"], prompt))
            is_exact = is_whole and not grade_calls(text, row["expected"], prompt).mistake
            mistake = grades[-1].mistake if is_whole else "cut off"
            answer |= {"right": is_exact, "mistake": mistake}
            flags.setdefault(count, []).append(is_exact)

        scores: dict[str, Any] = {key: {"count": sum(each), "of": len(each)} for key, each in flags.items()}
        scores["accuracy"] = _share_of([not row[name]["mistake"] for row in self.rows])
        scores["thresholds"] = _threshold_scores([row[name] for row in self.rows])
        if self.kind == "labels":
            scores |= self._label_scores(grades, [row[name]["answer"] for row in self.rows])
        elif self.kind == "json":
            scores |= self._json_scores(grades)
        return scores

    def _json_scores(self, grades: list[Grade]) -> dict[str, Any]:
        """The share of answers that parse, and each field's accuracy where the reply or the answer has it."""
        parses = [grade.mistake != NOT_JSON for grade in grades if grade.fields is not None]
        fields: dict[str, list[bool]] = {name: [] for text in self.expected for name in fields_of(text) or {}}
        for grade in grades:
            for name, is_right in (grade.fields or {}).items():
                if name in fields:
                    fields[name].append(is_right)
        return {
            "parses": _share_of(parses),
            "fields": {name: _share_of(each) for name, each in fields.items()},
        }

    def _label_scores(self, grades: list[Grade], answers: list[str]) -> dict[str, Any]:
        given = [grade.label for grade in grades]
        pairs = Counter(zip(map(self.labels.find, self.expected), given, strict=True))
        others = Counter(
            without_thoughts(text) for text, label in zip(answers, given, strict=True) if label is None
        )
        times_wanted, times_given = self._by_label(Counter(self.expected)), Counter(given)
        labels = {}
        for label in sorted(times_wanted + self._by_label(self.trained)):
            right = pairs[label, label]
            labels[label] = {
                "precision": share(right, times_given[label]),
                "recall": share(right, times_wanted[label]),
            }
        return {
            "no_label": share(others.total(), len(answers)),
            "labels": labels,
            "confusions": [
                {"expected": wanted, "answer": label, "count": count}
                for (wanted, label), count in pairs.most_common()
                if label not in (wanted, None)
            ],
            "other_answers": [{"answer": text, "count": count} for text, count in others.most_common(20)],
        }

    def wrong_pictures(self) -> list[list[str]]:
        """Thumbnails for the tuned model's first mistakes. They are stored, so a report opens no image."""
        pairs = zip(self.replies, self.rows, strict=True)
        wrong = [reply for reply, row in pairs if row["tuned"]["mistake"]][:MAX_MISTAKES]
        pictures = (self.tokenizer.vision.pictures_in(reply.prompt)[-MAX_THUMBNAILS:] for reply in wrong)
        return [list(map(thumbnail, each)) for each in pictures]

    def majority_baseline(self) -> dict[str, Any]:
        """The accuracy of always giving the label that training saw most often."""
        wanted = self._by_label(Counter(self.expected))
        counts = self._by_label(self.trained) or wanted
        label = max(sorted(counts), key=counts.__getitem__)
        return share(wanted[label], wanted.total()) | {
            "label": label,
            "commonest_in": "the training data" if self.trained else "the scored rows",
            "best_single_label": share(max(wanted.values()), wanted.total()),  # the best any one label scores
        }

    def _by_label(self, spellings: Counter[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for text, count in spellings.items():
            counts[self.labels.find(text) or text] += count
        return counts


def _share_of(flags: list[bool]) -> dict[str, Any]:
    return share(sum(flags), len(flags))


def _threshold_scores(answers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each threshold, the share of answers that reach it, and the share of those that are right."""
    scores = []
    for least in THRESHOLDS:
        kept = [not each["mistake"] for each in answers if (each["confidence"] or 0) >= least]
        scores.append({"confidence": least, "rows": share(len(kept), len(answers)), "right": _share_of(kept)})
    return scores


def _count_name(reply: str, unread_sign: str) -> str:
    """The name of the score that `reply` counts towards. `unread_sign` marks unparseable tool calls."""
    if parse_calls(reply):
        return "right_calls"
    is_call = call_format(reply) is not LLAMA or (unread_sign and unread_sign in reply)
    return "exact_calls" if is_call else "exact_answers"


def _trained_labels(data: RunData, is_asked_for: bool) -> Counter[str]:
    """Counts the labels in the training data. If `is_asked_for`, any short reply is a label."""
    counts = data.replies.labels if data.replies else {}
    if is_asked_for and not counts and data.training:
        counts = count_short_replies(data.training.train, data.tokenizer)
    labels: Counter[str] = Counter()
    for label, count in counts.items():
        labels[label.strip()] += count
    return labels


def _with_image_tags(prompt: np.ndarray, tokenizer: Tokenizer) -> str:
    """The decoded prompt, with one <image> in place of each image's tokens."""
    text = tokenizer.decode(prompt.tolist())
    for picture in tokenizer.vision.pictures_in(prompt):
        text = text.replace(tokenizer.vision.expanded(["", ""], [picture]), IMAGE_TAG, 1)
    return text


def _around_user_turn(tokenizer: Tokenizer) -> tuple[str, str]:
    """The template's text just before a user's message, and all its text after. Empty if unknown."""
    with suppress(UserError):
        probe = tokenizer.decode(tokenizer.encode_prompt([{"role": "user", "content": "PROBE"}]))
        before, _, after = probe.partition("PROBE")
        if header := re.search(r"[<\[][^<\[]*$", before):
            return header[0].rstrip(" "), after  # SmolVLM writes that space only before a text
    return "", ""
