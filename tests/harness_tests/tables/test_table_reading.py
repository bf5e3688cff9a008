"""A table gives the same examples in every form, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from harness import FederationConfig, InputError
from harness.data.dataset import data_root


def people(count=60, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, count),
            "weight": rng.normal(70, 9, count).round(1),
            "job": rng.choice(["nurse", "cook", "pilot"], count),
            "sick": rng.choice(["no", "yes"], count),
        }
    )


def load(source, task=None, **settings):
    config = FederationConfig(
        dataset={"name": source, **settings}, **{"task": task} if task else {}
    )
    return config.dataset.load_for(data_root(), config.task)


def assert_same(found, expected):
    for one, other in ((found.train, expected.train), (found.test, expected.test)):
        torch.testing.assert_close(one.truth(), other.truth())


def test_features_are_scikit_learns_fitted_on_the_test_rows_alone():
    train, test = people(), people(30, seed=1)
    train.loc[3, "weight"], train.loc[4, "job"], train.loc[5, "age"] = np.nan, "judge", 9000
    with pytest.warns(UserWarning, match="1 in 'job'"):
        data = load((train, test), target="sick")
    reference = make_column_transformer(
        (make_pipeline(StandardScaler(), SimpleImputer()), ["age", "weight"]),
        (OneHotEncoder(handle_unknown="ignore"), ["job"]),
    ).fit(test)
    np.testing.assert_allclose(data.train.rows[:, :-1], reference.transform(train), 1e-5, 1e-6)
    assert data.train.rows[:, -1].nonzero().tolist() == [[4]]
    assert data.facts["unseen_categories"] == {"job": 1}
    assert data.facts["missing_numbers"] == {"weight": 1}
    assert data.inputs == load((people(seed=7), test), target="sick").inputs
    assert torch.equal(data.inputs.encode(train), data.train.rows)


def test_rows_decode_to_the_table_with_its_missing_values():
    table = people()
    table.loc[::2, "weight"], table.loc[::3, "job"] = np.nan, None
    data = load(table, target="sick")
    expected = table[~data.held_out].drop(columns="sick").fillna({"job": "(missing)"})
    expected = expected.astype({"age": float})
    found = data.inputs.decode(data.train.rows)
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), check_dtype=False)
    assert [data.class_names[c] for c in data.row_labels] == list(table.sick[~data.held_out])


@pytest.mark.filterwarnings("ignore:The table's first column")
@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("t.csv", {}),
        ("t.CSV", {"sep": ";", "decimal": ",", "encoding": "utf-16"}),
        ("t.tsv", {"sep": "\t"}),
        ("t.csv", {"index": True}),
        ("t.data", {"header": False}),
        ("t.parquet", None),
    ],
)
def test_every_file_gives_what_the_dataframe_gives(tmp_path, file, options):
    table, path = people(), tmp_path / file
    table.loc[::7, "weight"] = np.nan
    if options is None:
        table.to_parquet(path)
    else:
        table.to_csv(path, **{"index": False} | options)
    expected = load(table, target="sick")
    assert_same(load(path, target=-1), expected)
    if file != "t.data":
        assert_same(load(path, target=" Sick"), expected)


def test_arrays_from_python_and_from_a_file_agree(tmp_path):
    table = people()
    x, y = table[["age", "weight"]].to_numpy(), (table.sick == "yes").to_numpy(int)
    np.savez(tmp_path / "t.npz", X=x, y=y, classes=["well", "ill"])
    expected = load(table.drop(columns="job"), target="sick")
    for source in (
        (x, y),
        (torch.tensor(x), torch.tensor(y)),
        (table[["age", "weight"]], table.sick),
    ):
        assert_same(load(source), expected)
    assert_same(data := load(tmp_path / "t.npz"), expected)
    assert data.class_names == ["well", "ill"]
    assert FederationConfig(dataset=tmp_path / "t.npz").model.widths == (64, 64)
    assert len(load(((x, y), (x[:9], y[:9]))).test) == 9


def test_a_table_in_the_format_of_uci_adult(tmp_path):
    train, test = people(), people(30, seed=1)
    train.loc[2, "job"] = test.loc[2, "job"] = "?"
    for name, table, title, end in (
        ("a.data", train, "", ""),
        ("a.test", test, "|1x3 Cross\n", "."),
    ):
        lines = [", ".join(map(str, row)) + end for row in table.to_numpy()]
        (tmp_path / name).write_text(title + "\n".join(lines) + "\n\n")
    data = load(tmp_path / "a.data", test=tmp_path / "a.test", columns=list(train), target="sick")
    assert_same(data, load((train, test), target="sick"))
    assert data.class_names == ["no", "yes"]
    assert data.inputs.columns[2].categories == ("(missing)", "cook", "nurse", "pilot", "(other)")
    with pytest.raises(InputError, match="No header names the target"):
        load(tmp_path / "a.data", target="sick")


def test_test_columns_are_matched_by_name():
    train, test = people(), people(30, seed=1)
    shuffled = test[test.columns[::-1]].rename(columns=str.upper)
    assert_same(load(train, test=shuffled, target="sick"), load((train, test), target="sick"))


def test_classes_that_only_private_rows_have_are_declared():
    train = people()
    train.loc[0, "sick"] = "rare"
    with pytest.warns(UserWarning, match=r"'rare'.*no epsilon covers"):
        data = load((train, people()), target="sick")
    assert data.facts["classes_from_private_rows"] == ["rare"]
    with pytest.raises(InputError, match=r"Row 0 of the test rows.*no training row has .*'rare'"):
        load((people(), train), target="sick")


def test_the_task_decides_how_targets_are_read():
    table = people(200).assign(fever=lambda t: t.age > 50)
    with pytest.raises(InputError, match=r'is a fraction.*task = "regression"'):
        load(table, target="weight")
    with pytest.raises(InputError, match=r'different values.*task = "regression"'):
        load(table, target="age")
    with pytest.raises(InputError, match=r'2 target columns.*"multilabel"'):
        load(table, target=["sick", "fever"])
    ages = [str(age) for age in sorted(set(table.age))]
    with pytest.warns(UserWarning, match="No test row has"):
        assert load(table, "classification", target="age").class_names == ages
    for task, target, expected in (
        ("regression", "age", table.age),
        ("regression", ["age", "weight"], table[["age", "weight"]]),
        ("multilabel", ["sick", "fever"], np.column_stack([table.sick == "yes", table.fever])),
    ):
        data = load(table, task, target=target)
        np.testing.assert_array_equal(data.row_labels, np.float32(expected)[~data.held_out])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"n": np.arange(60)}, "'n' looks like row numbers"),
        ({"PatientId": np.arange(60) * 37 % 23}, "'PatientId' looks like row numbers"),
        ({"note": [f"seen on day {n}" for n in range(60)]}, "'note' has 60 different.*free text"),
        ({"dose": ["5", "7"] * 29 + ["5", "7 mg"]}, "Row 59, column 'dose': '7 mg'"),
        ({"dose": [1.0] * 59 + [np.inf]}, "Row 59, column 'dose': 'inf'"),
        ({"pay": ["$1,200", "$900"] * 30}, "Row 0, column 'pay'"),
        ({"day": ["2024-01-02", "2024-01-03"] * 30}, "Row 0, column 'day'"),
        ({"sex": ["Male", "male", "Female"] * 20}, "'male' is also spelt 'Male'"),
        ({"sick": ["no", "yes", "yes."] * 20}, "'yes.' is also spelt 'yes'"),
        ({"ward": ["a"] * 59 + ["Total"]}, "Row 59, 'Total', looks like a summary"),
        ({"blank": np.nan}, "'blank' has no value"),
        ({"sick": ["yes", None] * 30}, "Row 1, column 'sick': the target is missing"),
        ({"sick": "yes"}, "two classes"),
    ],
)
def test_a_doubtful_column_is_refused_by_name(column, message):
    with pytest.raises(InputError, match=message):
        load(people().assign(**column), target="sick")


def test_settings_settle_what_a_column_is():
    table = people().assign(n=np.arange(60), zip=[501, 902] * 30, id=0, dose=[-999, 1, 3] * 20)
    settings = {"numeric": "n", "categorical": "zip", "ignore_columns": "id,job", "missing": -999}
    columns = {c.name: c for c in load(table, target="sick", **settings).inputs.columns}
    assert list(columns) == ["age", "weight", "n", "zip", "dose"]
    assert columns["zip"].categories == ("501", "902", "(other)")
    assert columns["dose"].flags_missing
    assert 1 < columns["dose"].mean < 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set dataset.target.*Choices: age, job, sick, weight"),
        ({"target": "sik"}, "Did you mean 'sick'"),
        ({"target": "sick", "ignore_columns": "sick"}, "is the target"),
        ({"target": "sick", "columns": "a,b"}, "2 names for 4 columns"),
        ({"target": "sick", "test": people().drop(columns="age")}, "no column 'age'"),
    ],
)
def test_settings_that_do_not_fit_the_table_are_refused(tmp_path, settings, message):
    people().to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "t.csv", **settings)
