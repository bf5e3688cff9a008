import json

import pytest
import torch

from harness import MODELS, GraphInput, InputError, TableExamples, TableInput
from harness.modalities.inputs import INPUTS
from harness.modalities.tables.examples import table_knowledge

COLUMNS = [
    {"name": "age", "mean": 40, "scale": 10, "flags_missing": True},
    {"name": "sex", "categories": ["f", "m"]},
]
ROWS = torch.tensor([[0.5, 0, 1, 0], [0, 1, 0, 1], [0.5, 0, 0, 1]])


def test_rows_decode_into_the_tables_own_units():
    decoded = TableInput(4, columns=COLUMNS).decode(ROWS)
    assert decoded.fillna(-1).to_dict("list") == {"age": [45, -1, 45], "sex": ["f", "m", "m"]}
    assert list(TableInput(4).decode(ROWS)) == ["x0", "x1", "x2", "x3"]


def test_a_description_is_plain_data():
    inputs = TableInput(4, 3, (0, torch.ones(4)), COLUMNS)
    assert INPUTS.resolve(json.loads(json.dumps(INPUTS.describe(inputs)))) == inputs
    assert "count" not in TableInput(4).model_fields_set


@pytest.mark.parametrize(
    "settings", [{"bounds": (1, 0)}, {"bounds": (0, [1, 2])}, {"bounds": 1}, {"columns": COLUMNS}]
)
def test_settings_that_do_not_fit_the_features_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        TableInput(3, **settings)


def test_the_commonest_row_is_taken_column_by_column():
    known = table_knowledge(TableExamples(ROWS, torch.zeros(3), TableInput(4, columns=COLUMNS)))
    assert known["commonest_row"].tolist() == [0.5, 0, 0, 1]
    assert torch.equal(known["pool"], ROWS)


def test_the_perceptron_takes_rows_and_no_graph():
    assert MODELS.build("mlp").build(TableInput(4), 2)(ROWS).shape == (3, 2)
    with pytest.raises(InputError, match="takes images or rows"):
        MODELS.build("mlp").build(GraphInput(4), 2)
