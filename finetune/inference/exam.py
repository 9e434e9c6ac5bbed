"""The questions that `eval` asks: what kind of answer they have, and how each model's answers score."""

import logging
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from finetune.args import require
from finetune.data.labels import MAX_LABELS, MOST, are_few, could_be_label
from finetune.data.source import Source
from finetune.inference.held_out import last_user_turn, replies_of
from finetune.inference.json_fields import JsonFields, fields_of
from finetune.inference.labels import Labels
from finetune.inference.own_rows import OwnRows
from finetune.inference.sampling import Answer
from finetune.inference.scoring import count_marks, kind_of, mark
from finetune.inference.session import Session
from finetune.inference.tool_calls import without_thoughts
from finetune.inference.unread_formats import has_unread_reasoning, sign_of_unread_calls
from finetune.monitoring.shares import share

logger = logging.getLogger(__name__)

Kind = Literal["auto", "labels", "json", "text"]
# Up to here, labels and JSON are answered without --generate.
QUICK_REPLIES = 1_000
QUICK_TOKENS = 15_000


def are_json(replies: list[str]) -> bool:
    return sum(fields_of(reply) is not None for reply in replies) >= MOST * len(replies)


def are_short(replies: list[str]) -> bool:
    return sum(map(could_be_label, replies)) >= MOST * len(replies)


class Exam:
    """It has no `rows` if nothing is to be asked. `given` are the keys of the command's settings."""

    def __init__(
        self,
        session: Session,
        sources: list[Source],
        given: Collection[str],
        generate: bool | None,
        kind: Kind,
        limit: int | None,
        max_tokens: int | None,
    ) -> None:
        self.session = session
        self.sources = sources
        self.given = given
        self.rows: list[dict[str, Any]] = []
        self.kind = kind
        self.scorer: Labels | JsonFields | None = None
        if generate is False:
            return
        tokenizer = session.tokenizer
        most = limit if generate else QUICK_REPLIES + 1
        self.replies = list(islice(replies_of(sources, tokenizer.stop_ids), most))
        if not self.replies:
            require(not generate, "--generate", "needs conversations; the data is plain text")
            return
        self.max_tokens = max_tokens or 2 * max(len(reply.tokens) for reply in self.replies) + 32
        if generate or self._is_quick():
            expected = [tokenizer.decode(reply.tokens) for reply in self.replies]
            unread_sign = sign_of_unread_calls(tokenizer)
            self.counted_as = [kind_of(reply, unread_sign) for reply in expected]
            self._find_kind([without_thoughts(reply) for reply in expected])
            if generate or self.scorer:
                self._ask(expected)
                return
        logger.info("To have the model answer too, and see how often it is right, add --generate")

    def _is_quick(self) -> bool:
        tokens = sum(len(reply.tokens) for reply in self.replies)
        longest = max(len(reply.prompt) for reply in self.replies) + self.max_tokens
        fits = not self.session.args.why_too_long(longest)
        return fits and len(self.replies) <= QUICK_REPLIES and tokens <= QUICK_TOKENS

    def _find_kind(self, replies: list[str]) -> None:
        is_open = self.kind == "auto" and set(self.counted_as) == {"exact_answers"}  # no tool is called
        if self.kind == "json" or (is_open and are_json(replies)):
            has_json = any(fields_of(reply) is not None for reply in replies)
            require(has_json, "--kind", "is json, but no reply is a JSON object or list. Remove it")
            self.scorer = JsonFields(replies)
        elif self.kind == "labels" or (is_open and are_short(replies)):
            # A few held-out rows may repeat no label, so the training data has a say.
            trained = self._trained_replies()
            if self.kind == "labels" or are_few(trained + Counter(replies)):
                self.scorer = Labels(replies, trained)
        if self.scorer:
            self.kind = "labels" if isinstance(self.scorer, Labels) else "json"
        else:
            self.kind = "text"

    def _trained_replies(self) -> Counter[str]:
        """Empty if they are unknown, or far too varied for labels."""
        tokenizer = self.session.tokenizer
        saved = self.session.saved
        training = OwnRows(saved, tokenizer, self.given).find_training() if saved.origin.run_dir else None
        counts: Counter[tuple[int, ...]] = Counter()
        for reply in replies_of(training.train if training else [], tokenizer.stop_ids):
            counts[tuple(reply.tokens)] += 1
            if len(counts) > 100 * MAX_LABELS:  # each may have its own reasoning
                return Counter()
        texts: Counter[str] = Counter()
        for tokens, count in counts.items():
            texts[without_thoughts(tokenizer.decode(tokens))] += count
        labels = Counter({text: count for text, count in texts.items() if could_be_label(text)})
        return labels if are_few(labels) or self.kind == "labels" else Counter()

    def _ask(self, expected: list[str]) -> None:
        """Also warns where an answer could be right and still be marked wrong."""
        tokenizer = self.session.tokenizer
        self.prompts = []
        for reply, text in zip(self.replies, expected, strict=True):
            source, line, prompt, _ = reply.question()
            self.prompts.append(prompt)
            asked = last_user_turn(prompt, tokenizer)
            self.rows.append({"source": source, "line": line, "prompt": asked, "expected": text})
        if "exact_calls" in self.counted_as:
            logger.warning(
                f"The tool calls in {self.counted_as.count('exact_calls')} of the replies cannot be read. "
                "They are compared as text, so calls that differ only in order or spacing count as wrong."
            )
        if has_unread_reasoning(tokenizer):
            logger.warning("This model's reasoning cannot be told from its answer, so it is compared too.")

    def add_input(self, folder: Path) -> None:
        from finetune.inference.answer_table import input_rows

        cells = []
        for source in self.sources:
            samples = [reply.sample for reply in self.replies if reply.source is source]
            cells += input_rows(source, samples, folder, self.session.saved.settings.data)
        for row, of_row in zip(self.rows, cells, strict=True):
            row["input"] = of_row

    def mark(self, name: str, answers: list[Answer]) -> dict[str, Any]:
        """Writes a model's answers into the rows, under its name, and gives its scores."""
        decode = self.session.tokenizer.decode
        for row, prompt, answer in zip(self.rows, self.prompts, answers, strict=True):
            row[name] = mark(decode(answer.tokens), answer.finish, row["expected"], decode(prompt))
        marks = [row[name] for row in self.rows]
        are_whole = [answer.finish == "stop" for answer in answers]
        if self.scorer:
            scores, mistakes = self.scorer.score(
                [without_thoughts(each["answer"]) for each in marks], are_whole
            )
        else:
            mistakes = ["" if each["right"] else "differs" for each in marks]
            scores = {"accuracy": share(mistakes.count(""), len(marks))}
        for each, mistake, is_whole in zip(marks, mistakes, are_whole, strict=True):
            each["mistake"] = mistake if is_whole else "cut off"
        return count_marks(marks, self.counted_as) | scores

    def describe(self) -> dict[str, Any]:
        """What holds for every model."""
        facts: dict[str, Any] = {"kind": self.kind if self.rows else None}
        if isinstance(self.scorer, Labels):
            facts["majority_baseline"] = self.scorer.baseline()
        return facts
