"""Scores for answers that are one of a small set of labels."""

from collections import Counter
from typing import Any

from finetune.data.labels import commonest_spellings, label_key
from finetune.monitoring.shares import share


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
