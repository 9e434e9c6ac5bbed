"""Tables in memory give the rows that a clean file holds."""

import json
from datetime import date
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from finetune.data.in_memory import Rows
from finetune.errors import UserError

CLEAN = [{"text": "007", "label": "lost"}, {"text": "naïve\n“two”", "label": "late"}]
COLUMNS = {key: [row[key] for row in CLEAN] for key in CLEAN[0]}


def labelled():
    return datasets.Dataset.from_list(CLEAN).class_encode_column("label")


def written(table, folder):
    with Rows(table, "data", is_for_training=True).in_file(folder) as path:
        return [json.loads(line) if line.strip() else line for line in path.read_text().splitlines()]


def test_every_container_gives_the_same_file(tmp_path):
    frame = pd.DataFrame(CLEAN, index=[7, 7])
    tables = [CLEAN, tuple(CLEAN), iter(CLEAN), COLUMNS, pa.table(COLUMNS)]
    tables += [frame, frame.astype("category"), frame.convert_dtypes(dtype_backend="pyarrow")]
    tables += [[row for _, row in frame.iterrows()]]
    tables += [labelled(), labelled().with_format("numpy"), labelled().with_format("torch")]
    tables += [
        labelled().to_iterable_dataset(),
        datasets.DatasetDict(test=labelled().take(1), train=labelled()),
    ]
    for table in tables:
        assert written(table, tmp_path) == CLEAN, type(table)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        (pd.Series([3, None], dtype="Int64"), [3, None]),
        (pd.Series([2**60 + 1, 0]), [2**60 + 1, 0]),  # beside floats, a row of `iterrows` would round it
        (pd.Series([3, None]), [3, None]),
        (pd.Series([0.1, None], dtype="float32"), [0.1, None]),
        (pd.Series([True, None], dtype="boolean"), [True, None]),
        (pd.Series(["nan", np.nan]), ["nan", None]),
        (pd.to_datetime(["2024-03-01 09:30", None]), ["2024-03-01 09:30:00", None]),
        (pd.to_datetime(["2024-03-01", None]), ["2024-03-01", None]),
        ([np.datetime64("2024-03-01T09:30", "ns"), "soon"], ["2024-03-01 09:30:00", "soon"]),
        ([date(2024, 3, 1), Decimal("1.50")], ["2024-03-01", "1.50"]),
        ([np.array([1, 2]), {"a": np.int8(1), "b": None}], [[1, 2], {"a": 1, "b": None}]),
    ],
)
def test_cells(tmp_path, column, cells):
    frame = pd.DataFrame({0: [0.5, 1.5], "features": column})
    wanted = [{"0": 0.5, "features": cells[0]}, {"0": 1.5, "features": cells[1]}]
    assert json.dumps(written(frame, tmp_path)) == json.dumps(wanted)  # in which 3 is not 3.0


def test_the_nulls_that_arrow_adds_are_taken_out(tmp_path):
    rows = [{"calls": [{"arguments": {"city": "Oslo"}}, {"arguments": {"days": 2}}]}]
    dataset = datasets.Dataset(pa.Table.from_pylist(rows))
    assert dataset[0] != rows[0]
    assert written(dataset, tmp_path) == written(dataset.to_pandas(), tmp_path) == rows


def test_a_row_without_a_label_and_an_empty_row(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["a", "b"]))
    dataset = datasets.Dataset.from_dict({"text": ["x", None, "y"], "label": [-1, None, 1]}, features)
    assert written(dataset, tmp_path) == [{"text": "x", "label": None}, "", {"text": "y", "label": "b"}]


def endless():
    row = {}
    row["self"] = row
    return [row]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "Two columns of `data` are called `a`"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "Two columns of `data` are called `1`"),
        (pd.DataFrame({"a": ["x", b"y"]}, index=["p", "q"]), r"data.loc\['q'\]: `a` holds .* bytes"),
        (pd.DataFrame({"a": []}), "has no rows"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        (["a.csv", "b.csv"], r"data\[0\] is a string"),
        (CLEAN[0], "not this dict"),
        (None, "not this NoneType"),
        (endless(), r"data\[0\]: The row is nested"),
    ],
)
def test_refusals(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        written(table, tmp_path)


def test_scoring_takes_the_only_other_split():
    splits = datasets.DatasetDict(train=labelled(), test=labelled().take(1))
    assert Rows(splits, "held_out").values == CLEAN[:1]
    splits["validation"] = labelled()
    with pytest.raises(UserError, match="splits train, test, validation. Give one"):
        Rows(splits, "held_out")
