"""A table that was saved or typed differently gives the same result, or names the cause."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import storm_fast as sf
from numpy.testing import assert_allclose
from storm_fast.estimators import RobustRegressor

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.integers(-99, 99, (60, 3)) / 8, columns=list("abc")).assign(
    site=RNG.choice(["north", "south", "east"], 60), label=RNG.choice([-1, 1], 60)
)


def read_back(table, write_options=None, edit_text=str, **read_options):
    text = table.to_csv(**{"index": False, **(write_options or {})})
    return pd.read_csv(io.StringIO(edit_text(text)), **read_options)


def evaluate_table(table):
    features = table.drop(columns=["site", "label"])
    problem = sf.problems.group_robust(features, table["label"], table["site"], loss="logistic")
    return problem.value({"weights": {"a": 0.1, "b": -0.2, "c": 0.3}, "intercept": 0.5})


@pytest.mark.parametrize(
    "table",
    [
        read_back(TABLE, {"index": True}, index_col=0),
        read_back(TABLE, {"sep": ";", "decimal": ","}, sep=";", decimal=","),
        read_back(TABLE, {"quoting": 1}),
        read_back(TABLE, dtype_backend="pyarrow"),
        read_back(TABLE, dtype={"label": str}),
        TABLE.assign(label=TABLE["label"].map("{:+d}".format)),
        TABLE.astype(object),
        TABLE.astype("category"),
        TABLE.astype({"a": "float32", "b": pd.SparseDtype(float, 0)}),
        TABLE.convert_dtypes(),
        TABLE.sample(frac=1, random_state=0),
        TABLE[TABLE.columns[::-1]],
        TABLE.set_index(pd.date_range("2020", periods=60)),
    ],
)
def test_variant_gives_same_value(table):
    assert_allclose(evaluate_table(table), evaluate_table(TABLE), rtol=1e-13)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (read_back(TABLE, {"index": True}), "'Unnamed: 0'.*saved index"),
        (read_back(TABLE[::2], {"index": True}), "'Unnamed: 0'.*saved index"),
        (read_back(TABLE, {"sep": ";", "decimal": ","}, sep=";"), r"'a'.*such as '-?\d+,\d+'"),
        (read_back(TABLE, dtype=str), "'a'.*numbers stored as text"),
        (read_back(TABLE, edit_text=lambda text: text + text), "'a'.*such as 'a'"),
        (read_back(TABLE, edit_text=lambda text: text + ",,,,\n"), "'a'.*missing value in row 60"),
        (read_back(TABLE, edit_text=lambda text: text.replace("\n", ",\n")), "'Unnamed: 5'.*NaN"),
        (read_back(TABLE, edit_text=lambda text: text.replace("east", "east ", 1)), "whitespace"),
        (read_back(TABLE, edit_text=lambda text: text.replace("b", " b", 1)), "' b'"),
        (TABLE.assign(b=TABLE["b"].map("{}%".format)), "'b'.*such as '.*%'"),
        (TABLE.assign(day=pd.date_range("2020", periods=60)), "'day'.*dates"),
    ],
)
def test_variant_error_names_cause(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate_table(table)


def test_estimator_refuses_saved_index():
    with pytest.raises(ValueError, match="saved index"):
        RobustRegressor().fit(read_back(TABLE[list("abc")], {"index": True}), TABLE["label"])


def test_index_that_arrow_stored_as_column_is_refused():
    with pytest.raises(ValueError, match="saved index"):
        sf.Dataset(x=pa.table(TABLE[list("abc")].sample(frac=1, random_state=0)))
