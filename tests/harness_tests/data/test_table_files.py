import tracemalloc

import numpy as np
import pandas as pd
import pytest

from harness import InputError
from harness.core.user_files import read_text
from harness.data.table_files import read_table


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "table").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "table", lambda cells: "label" in cells)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["a,é\n", "1,£5 ±½\n2,“x”€\n", "µ,°C\nÅÄÖ,ÿ§¶", "+/v8", ""])
def test_short_files_keep_every_letter(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("data", [b"a,\x81\x8d", b"a\0b", "aé".encode("utf-16")[:-1]])
def test_bytes_that_are_no_text_are_refused(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match="not text"):
        read_text(tmp_path / "file")


def test_no_header_a_title_and_missing_values(read):
    table = read("|1x3 Cross validator\n25, New York, 7\n?, ?, 8.5\n\n31, #f00, \n")
    assert (table.header, table.width, table.rows.tolist()) == (None, 3, [2, 3, 5])
    assert table.texts(1).tolist() == [["New York", "?", "#f00"]]
    expected = [[25, 7], [np.nan, 8.5], [31, np.nan]]
    np.testing.assert_array_equal(table.values([0, 2], "."), expected)
    with pytest.raises(InputError, match="Row 3, column 1: the value is missing"):
        table.numbers([0, 2])


@pytest.mark.parametrize(("name", "title"), [("adult.data", 0), ("adult.test", 1)])
def test_adult_equals_pandas_told_its_layout(public_data, name, title):
    path = public_data(f"adult/{name}")
    reference = pd.read_csv(path, header=None, skiprows=title, skipinitialspace=True)
    table = read_table(path, lambda _: False)
    assert (len(table), table.width) == reference.shape
    np.testing.assert_array_equal(table.numbers([0, 2, 12]), reference[[0, 2, 12]])
    np.testing.assert_array_equal(table.texts(1, 14).T, reference[[1, 14]])


def test_text_stays_as_it_was_written(read):
    table = read('id,label\n007,NA\n1.50,"a, ""b""\nc"\n# a comment\nid,label\n1e3,None\n')
    assert table.texts(0, 1).tolist() == [["007", "1.50", "1e3"], ["NA", 'a, "b"\nc', "None"]]


@pytest.mark.parametrize("decimal", ".,")
def test_numbers_equal_pythons(read, decimal):
    rng = np.random.default_rng(0)
    values = rng.normal(size=2000) * 10.0 ** rng.integers(-25, 25, 2000)
    texts = [form.format(value) for value in values for form in ("{:.30f}", "{:.17g}", "{:.3e}")]
    table = read("label;x\n" + "".join(f"a;{text}\n" for text in texts).replace(".", decimal))
    assert table.numbers([1])[:, 0].tolist() == np.float32(list(map(float, texts))).tolist()


@pytest.mark.parametrize("cell", ["1.250", "inf", "nan", "1e39", "0x10", "1_0", "1,5,1"])
def test_a_late_cell_that_is_no_number_is_named(read, cell):
    with pytest.raises(InputError, match="Row 102, column 'x'"):
        read("label;x\n" + "a;0,5\n" * 100 + f"a;{cell}\n").numbers([1])


def test_each_column_may_show_the_decimal_mark_late_or_never(read):
    table = read("label;x;y\n" + "1,5;2.5;1\n" * 30 + "1,5;2.5;0,25\n")
    assert table.numbers([1])[-1] == 2.5
    assert table.numbers([2])[-1] == 0.25


def test_a_quote_within_a_cell_opens_nothing(read):
    table = read('The 5" disks\nlabel,x\n' + 'a,"1\n2"\n' * 30 + '3" disk,4\n')
    assert table.texts(0, 1)[:, -2:].tolist() == [["a", '3" disk'], ["1\n2", "4"]]


def test_an_open_quote_is_refused(read):
    with pytest.raises(InputError, match="quote left open"):
        read('label,x\na,1\n"b,2\nc,3\n')


def test_numbers_never_become_strings(tmp_path):
    path = tmp_path / "table"
    values = np.random.default_rng(0).random((5000, 50))
    np.savetxt(path, values, "%.6f", ",")
    tracemalloc.start()
    numbers = read_table(path, lambda _: False).numbers(range(50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(numbers, values, atol=1e-6)
    assert peak < 6 * path.stat().st_size


def test_a_table_past_the_memory_limit_is_refused(read, monkeypatch):
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "0.01")
    with pytest.raises(InputError, match="cells would need"):
        read("label,x\n" + "a,1\n" * 1000 + "," * 1000)
