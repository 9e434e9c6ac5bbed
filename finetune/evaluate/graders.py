"""Whether a model's answers are right: word for word, as labels, as JSON or as tool calls."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from finetune.args import require
from finetune.data.read.json_rows import check_depth
from finetune.data.source import Source
from finetune.data.survey import MAX_LABELS, MOST, are_few, commonest_spellings, could_be_label, label_key
from finetune.data.types import RowError
from finetune.evaluate.held_out import OwnRows, last_user_turn, replies_of
from finetune.inference.output import input_rows
from finetune.inference.replies import (
    call_format,
    call_marker,
    has_unread_reasoning,
    parse_calls,
    sign_of_unread_calls,
    without_thoughts,
)
from finetune.inference.sampler import Answer
from finetune.inference.session import Session
from finetune.monitoring.scores import share

logger = logging.getLogger(__name__)

# --- Whether answers match held-out replies: word for word, or as tool calls.


def is_right(answer: str, reply: str, prompt: str = "") -> bool:
    """Calls may differ in order, spacing and ids, but must be in the format that a server looks for."""
    answer = without_thoughts(answer)
    reply = without_thoughts(reply)
    wanted = parse_calls(reply, prompt)
    if not wanted:
        return answer == reply
    made = parse_calls(answer, prompt)
    return call_format(answer) == call_format(reply) and _spelt(made) == _spelt(wanted)


def _spelt(calls: list[dict[str, Any]]) -> list[str]:
    """As text, where 1.0 is 1 but true is not."""
    plain = json.loads(json.dumps(calls), parse_float=_whole_if_possible)
    return sorted(json.dumps(call, sort_keys=True) for call in plain)


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def mark(answer: str, finish: str, reply: str, prompt: str = "") -> dict[str, Any]:
    right = finish == "stop" and is_right(answer, reply, prompt)
    return {"answer": answer, "finish": finish, "right": right}


def kind_of(reply: str, unread_sign: str) -> str:
    """The count that a reply belongs to. `unread_sign` stands in calls whose format cannot be read."""
    if parse_calls(reply):
        return "right_calls"
    answer = without_thoughts(reply)
    is_call = call_marker(answer) or (unread_sign and unread_sign in answer)
    return "exact_calls" if is_call else "exact_answers"


def count_marks(marks: list[dict[str, Any]], kinds: list[str]) -> dict[str, dict[str, int]]:
    flags: dict[str, list[bool]] = {"exact_answers": [], "right_calls": [], "exact_calls": [], "cut_off": []}
    for marked, kind in zip(marks, kinds, strict=True):
        flags[kind].append(marked["right"])
        flags["cut_off"].append(marked["finish"] != "stop")
    return {kind: {"count": sum(each), "of": len(each)} for kind, each in flags.items() if each}


# --- Scores for answers that are one of a small set of labels.


class Labels:
    """Those of the replies that are scored, and those of the training data, which may be unknown."""

    def __init__(self, replies: list[str], trained: Counter[str]) -> None:
        self.names = commonest_spellings(trained + Counter(replies))
        self.wanted = [self.names[label_key(reply)] for reply in replies]
        self.trained: Counter[str] = Counter()
        for spelling, count in trained.items():
            self.trained[self.names[label_key(spelling)]] += count

    def baseline(self) -> dict[str, Any]:
        """The accuracy of always giving the label that training saw most often."""
        counts = self.trained or Counter(self.wanted)
        label = max(sorted(counts), key=counts.__getitem__)
        wanted = Counter(self.wanted)
        return share(wanted[label], wanted.total()) | {
            "label": label,
            "commonest_in": "the training data" if self.trained else "the scored rows",
            "best_single_label": share(max(wanted.values()), wanted.total()),  # chosen with hindsight
        }

    def score(self, answers: list[str], are_whole: list[bool]) -> tuple[dict[str, Any], list[str]]:
        """Also gives each answer's mistake, or "". An answer that was cut off is no label."""
        pairs: Counter[tuple[str, str]] = Counter()  # the wanted label and the given one
        others: Counter[str] = Counter()
        given: Counter[str] = Counter()
        mistakes = []
        for wanted, answer, is_whole in zip(self.wanted, answers, are_whole, strict=True):
            label = self.names.get(label_key(answer)) if is_whole else None
            if label is None:
                others[answer] += 1
                mistakes.append("no label")
            else:
                pairs[wanted, label] += 1
                given[label] += 1
                mistakes.append("" if label == wanted else "wrong label")

        totals = Counter(self.wanted)
        by_label = {}
        for name in sorted(self.names.values()):
            right = pairs[name, name]
            by_label[name] = {"precision": share(right, given[name]), "recall": share(right, totals[name])}
        scores = {
            "accuracy": share(mistakes.count(""), len(answers)),
            "no_label": share(others.total(), len(answers)),
            "labels": by_label,
            "confusions": [
                {"expected": wanted, "answer": label, "count": count}
                for (wanted, label), count in pairs.most_common()
                if label != wanted
            ],
            "other_answers": [{"answer": text, "count": count} for text, count in others.most_common(20)],
        }
        return scores, mistakes


# --- Scores for answers that are a JSON object or list.

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
Place = tuple[str | int, ...]  # the keys and indices that lead to a value
Fields = dict[str, dict[Place, Any]]  # `items[].size` has a value for each item


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def fields_of(text: str, may_be_fenced: bool = True) -> Fields | None:
    """None unless the whole text is an object or a list."""
    fenced = FENCED.fullmatch(text) if may_be_fenced else None
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=_refuse)
        check_depth([value])
    except (ValueError, RecursionError, RowError):
        return None
    if not isinstance(value, dict | list):
        return None
    fields: Fields = {}
    for name, place, leaf in _leaves(value, "", ()):
        fields.setdefault(name or "{}", {})[place] = (leaf, isinstance(leaf, bool))  # 1.0 is 1; true is not
    return fields


def _leaves(value: Any, name: str, place: Place) -> Iterator[tuple[str, Place, Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else key, (*place, key))
    elif isinstance(value, list) and value:
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{name}[]", (*place, index))
    else:
        yield f"{name}[]" if value == [] else name, place, value


class JsonFields:
    def __init__(self, replies: list[str]) -> None:
        self.replies = replies
        self.wanted = [fields_of(reply) for reply in replies]
        self.names = list(dict.fromkeys(name for fields in self.wanted for name in fields or {}))

    def score(self, answers: list[str], are_whole: list[bool]) -> tuple[dict[str, Any], list[str]]:
        """Also gives each answer's mistake, or "". A field counts where the reply or the answer has it."""
        parses = []
        mistakes = []
        seen: Counter[str] = Counter()
        missed: Counter[str] = Counter()
        for reply, wanted, answer, whole in zip(self.replies, self.wanted, answers, are_whole, strict=True):
            if wanted is None:  # one of a few replies in words
                mistakes.append("" if whole and answer == reply else "differs")
                continue
            # A program that expects bare JSON would fail on a code fence.
            parsed = fields_of(answer, may_be_fenced=reply.startswith("```")) if whole else None
            parses.append(parsed is not None)
            given = parsed or {}
            names = list(wanted | given)
            wrong = [name for name in names if wanted.get(name) != given.get(name)]
            seen.update(names)
            missed.update(wrong)
            if parsed is None:
                mistakes.append("not JSON")
            else:
                mistakes.append(f"wrong {', '.join(wrong)}" if wrong else "")
        scores = {
            "accuracy": share(mistakes.count(""), len(answers)),
            "parses": share(sum(parses), len(parses)),
            "fields": {name: share(seen[name] - missed[name], seen[name]) for name in self.names},
        }
        return scores, mistakes


# --- The questions that `eval` asks: what kind of answer they have, and how each model's answers score.

Kind = Literal["auto", "labels", "json", "text"]
# Up to here, labels and JSON are answered without --generate.
QUICK_REPLIES = 1_000
QUICK_TOKENS = 15_000


def are_json(replies: list[str]) -> bool:
    return sum(fields_of(reply) is not None for reply in replies) >= MOST * len(replies)


def are_short(replies: list[str]) -> bool:
    return sum(map(could_be_label, replies)) >= MOST * len(replies)


class GenerationEval:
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
