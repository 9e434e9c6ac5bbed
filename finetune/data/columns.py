"""Which columns are trained, and how labels are spelt. Where the data leaves doubt, the user is asked."""

import json
import re
from collections import Counter
from collections.abc import Callable

from finetune.args import DataArgs
from finetune.console import printable
from finetune.data.findings import count_of
from finetune.data.read.records import suffix_of
from finetune.data.reports import SourceReport
from finetune.data.survey import (
    MAX_LABEL_CHARS,
    MAX_LABELS,
    MOST,
    Survey,
    Values,
    are_few,
    commonest_spellings,
    could_be_label,
    label_key,
)
from finetune.errors import UserError
from finetune.field_names import Columns, fold, is_bookkeeping, meaning_of
from finetune.vision.pictures import IMAGE_SUFFIXES

MOST_LISTED = 30
MAX_RIVAL = 1 / 2  # ask the user if a label's variant spelling has more than this times the usual one's rows
MAX_RESPELT = 1 / 3  # the largest share of labelled rows that is respelt without asking
TAG_WORDS = 3  # a cell with more words than this is free text and not a label, even if it repeats
# Thai, Lao, Japanese and Chinese put no spaces between words, so WORD counts two characters as one word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"
WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")
DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4})([ T][\d:.+Z-]+( [A-Z]+)?)?")
MEDIA_FILE = re.compile(
    r"(?i)(\S+\s){0,2}\S*\.(png|jpe?g|gif|webp|bmp|tiff?|heic|wav|mp3|flac|mp4)(\?\S*|\W*)"
)
IMAGE_PATH = re.compile(rf"(?is)(?!\w+://).*({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\W*")
NUMBERED_NAME = re.compile(r"(.*_|op)?[a-h]|\D+\d")  # a multiple-choice column, such as `B` or `ending2`
GENERATED = re.compile(r"confidence(\..*)?|finish|sample|source|line")  # what `generate` adds beside `answer`
NAMED_FIELDS = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather")  # have no header row
FLAGS = """\
Name the columns with --data.columns.prompt NAME --data.columns.completion NAME, or in `data.columns`.
  Several columns: --data.columns.prompt '[NAME, NAME]', and likewise for the completion
  A better and a worse answer: --preference.loss dpo --data.columns.chosen NAME --data.columns.rejected NAME
  A conversation: --data.columns.messages NAME
  Images: --data.columns.images NAME, or '' for none
  Plain text: --data.columns.text NAME"""
LABEL_FLAGS = """\
If labels rate the answers, add --data.columns.label NAME: rows with false or 0 are then left out.
If they do not, add --data.columns.label ''"""
SPELLING_FLAGS = """\
Some answers differ only in case or spacing, too often for typing slips: {} and {}. Set `data.spellings`:
  To train every answer as it is written: --data.spellings '[""]'
  To train each label in one spelling, list those: --data.spellings '[{}]'"""


def evident_images(survey: Survey, known: Columns) -> Columns:
    """Guesses the column of images: only if none is named, and one unknown column holds images' paths."""
    meanings = {name: meaning_of(name, known) for name in survey.columns}
    if "images" in known or "images" in meanings.values():
        return {}
    unknown = [name for name, meaning in meanings.items() if not meaning]
    found = [name for name in unknown if _share(survey.columns[name], IMAGE_PATH.fullmatch) > 0.5]
    return {"images": found[0]} if len(found) == 1 else {}


def evident_columns(survey: Survey, known: Columns) -> Columns:
    """Guesses the prompt and answer columns: only if two candidates remain and the second holds labels.

    Beside images, which can be the whole prompt, one remaining candidate is the answer.
    """
    left = [name for name in survey.columns if not _is_set_aside(name, survey, known)]
    has_images = any(meaning_of(name, known) == "images" for name in survey.columns)
    if survey.doubt and has_images and len(left) == 1:
        return {"completion": left[0]} if meaning_of(left[0], known) in (None, "label", "text") else {}
    if not survey.doubt or len(left) != 2:
        return {}
    prompt, answer = left
    names_agree = meaning_of(prompt, known) in (None, "text", "prompt", "input")
    names_agree &= meaning_of(answer, known) in (None, "label", "completion")
    labels = survey.columns[answer]
    has_header = answer not in labels
    has_labels = has_header and _distinct(labels) > 1 and _holds_labels(labels, survey)
    if names_agree and (has_labels or (answer == "answer" and _is_generated(survey))):
        return {"prompt": prompt, "completion": answer}
    return {}


def require_clear_columns(report: SourceReport, data: DataArgs, can_see: bool = False) -> None:
    spec, survey = report.spec, report.source.cached.survey
    if spec.is_eval and data.data and not data.instruct_data and report.source.rows["is_text"].any():
        return  # the run trains only on plain text, so plain text in its eval data is no surprise
    if any(finding.kind == "fatal" for finding in report.findings):
        return  # a fatal error in the file may hide rows, so that error is reported instead
    known = data.known_columns
    meanings = {meaning_of(name, known) for name in survey.columns}
    may_rate = spec.needs_answer and "label" not in known
    labels = _unclear_labels(survey, known, spec.has_pairs) if may_rate else []
    has_only_images = "images" in meanings and meanings.isdisjoint(("prompt", "input"))
    side = "completion" if has_only_images else "prompt"  # naming this one settles which columns count
    named = {fold(theirs) for ours, theirs in known.items() if ours.startswith(side)}
    is_named = not named.isdisjoint(map(fold, survey.columns))
    unused = [name for name in survey.columns if _is_unused_content(name, survey, known)]
    media = [name for name, values in survey.columns.items() if _is_media(values)]
    as_text = [name for name in media if survey.used[name]]
    unseen = [name for name in media if meaning_of(name, known) != "images"]
    if as_text:
        doubt = (
            f"`{as_text[0]}` holds the names of image or other media files, which are not trained as text."
        )
    elif survey.doubt:
        doubt = survey.doubt
    elif unused and spec.needs_answer and not is_named:
        doubt = ", ".join(f"`{name}`" for name in unused[:MOST_LISTED]) + " would be left out."
    elif unseen and (can_see or data.image_size) and "images" not in known:
        doubt = f"`{unseen[0]}` may hold images, which would be left out."
    elif labels and not meanings.isdisjoint(("completion", "messages", "chosen")):
        doubt = f"`{labels[0]}` may or may not rate the answers."
    else:
        return

    lines = [f"{spec.name} does not make clear which columns to train on. {doubt} The columns:"]
    for name, values in list(survey.columns.items())[:MOST_LISTED]:
        lines.append(f"  {name:24}  {_quoted(next(iter(values))[:60])}")
    if not any(meanings) and suffix_of(spec.files[0]) not in NAMED_FIELDS:
        lines.append("The first row is taken for the header. If it is a row of data, add a header above it.")
    lines += [FLAGS, LABEL_FLAGS] if labels else [FLAGS]
    raise UserError(printable("\n".join(lines)))


def new_spellings(reports: list[SourceReport], data: DataArgs) -> list[str]:
    """To add to `data.spellings`: the training data's usual spelling of each label that has several."""
    if "" in data.spellings:
        return []
    settled = {"", *map(label_key, data.spellings)}
    labels: Values = Counter()
    written: set[str] = set()
    for report in reports:
        for values in report.source.cached.survey.answers.values():
            written.update(values)
            if not report.spec.is_eval and _share(values, could_be_label) >= MOST and are_few(values):
                labels += values
    usual = {key: label for key, label in commonest_spellings(labels).items() if key not in settled}
    respelt = {text: usual[label_key(text)] for text in written if usual.get(label_key(text), text) != text}

    # A typing slip is rare. A spelling that is nearly as common as the usual one may be a different answer.
    slips = sorted((text for text in respelt if labels[text]), key=lambda text: (-labels[text], text))
    rivals = [text for text in slips if labels[text] > MAX_RIVAL * labels[respelt[text]]]
    if rivals or sum(labels[text] for text in slips) > MAX_RESPELT * labels.total():
        rival = (rivals or slips)[0]
        shown = [f"{_quoted(text)} ({count_of(labels[text], 'row')})" for text in (respelt[rival], rival)]
        raise UserError(printable(SPELLING_FLAGS.format(*shown, _quoted(respelt[rival]))))
    return sorted(set(respelt.values()))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _share(values: Values, has_trait: Callable[[str], object]) -> float:
    return sum(count for text, count in values.items() if has_trait(text.strip())) / values.total()


def _distinct(values: Values) -> int:
    return len(set(map(label_key, values)))


def _is_media(values: Values) -> bool:
    return _share(values, MEDIA_FILE.fullmatch) > 0.5


def _is_nested(values: Values) -> bool:
    return any(text.startswith(("[", "{")) for text in values)


def _holds_labels(values: Values, survey: Survey) -> bool:
    """Whether a column holds labels: short values, at most half as varied as the most varied column.

    The number of rows would be a poor yardstick, since every row may be duplicated.
    """
    counts = [_distinct(each) for name, each in survey.columns.items() if not is_bookkeeping(name)]
    repeats = _distinct(values) <= min(MAX_LABELS, max(counts, default=0) / 2)
    return repeats and _share(values, could_be_label) >= MOST and not _is_nested(values)


def _is_id_or_date(name: str, survey: Survey) -> bool:
    values = survey.columns[name]
    return (is_bookkeeping(name) and not _is_media(values)) or _share(values, DATE.fullmatch) > 0.5


def _is_content(values: Values, survey: Survey) -> bool:
    words = max(len(WORD.findall(text[:MAX_LABEL_CHARS])) for text in values)
    is_free_text = words > TAG_WORDS or (words > 1 and not _holds_labels(values, survey))
    return is_free_text or _is_nested(values) or _is_media(values)


def _is_generated(survey: Survey) -> bool:
    """Whether the rows are a sheet that `finetune generate` answered."""
    return {"answer", "confidence", "finish"} <= survey.columns.keys()


def _is_set_aside(name: str, survey: Survey, known: Columns) -> bool:
    """An id, a date, a constant or a system prompt is neither the prompt nor the answer."""
    values = survey.columns[name]
    if meaning_of(name, known):
        return meaning_of(name, known) in ("system", "images")
    if GENERATED.fullmatch(name) and _is_generated(survey):
        return True
    return _is_id_or_date(name, survey) or (len(values) == 1 and not _is_content(values, survey))


def _is_unused_content(name: str, survey: Survey, known: Columns) -> bool:
    """Whether a column with an unrecognised name is left out of training, yet seems to hold real content."""
    is_unknown = meaning_of(name, {}) is None or (meaning_of(name, known) == "text" and "text" not in known)
    if not is_unknown or survey.unused[name] <= 0 or _is_id_or_date(name, survey):
        return False
    return _is_content(survey.columns[name], survey) or _is_a_choice(fold(name), survey.answers.get(""))


def _is_a_choice(name: str, answers: Values | None) -> bool:
    if not answers:
        return False
    is_numbered = NUMBERED_NAME.fullmatch(name) and _share(answers, lambda text: len(text.strip("().")) == 1)
    return bool(is_numbered) or name in map(fold, answers) or name.startswith(("choice", "option"))


def _unclear_labels(survey: Survey, known: Columns, has_pairs: bool) -> list[str]:
    """The columns that may rate the answers, or may mean something else, such as a topic."""
    columns = survey.columns
    labels = [name for name in columns if meaning_of(name, known) == "label"]
    if has_pairs:
        winners = [name for name in columns if fold(name) == "winner"]
        return [name for name in labels + winners if len(columns[name]) > 1]
    is_kto = {"prompt", "completion"} <= set(map(fold, columns))
    is_kto |= any(meaning_of(name, known) == "messages" for name in columns)
    flags = [name for name in labels if _share(columns[name], re.compile("(?i)true|false").fullmatch) > 0.5]
    return [name for name in labels if fold(name) == "label" and not (is_kto and name in flags)]
