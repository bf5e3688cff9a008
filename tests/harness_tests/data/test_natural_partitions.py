"""Partitions that decide the number of clients, and the checks on any partition's result."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import scenarios
from harness import FederationConfig, InputError, Partition
from harness.federation.federation import Federation


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    hospital = rng.integers(1, 13, 240)
    return pd.DataFrame(
        {"hospital": hospital, "dose": hospital + rng.random(240) / 2, "label": hospital % 2}
    )


def doses(federation, client):
    data = federation.data
    return data.inputs.decode(data.train.rows[federation.shards[client]])["dose"].to_numpy()


@pytest.mark.parametrize("as_feature", [False, True])
def test_each_value_of_a_column_is_a_client(table, as_feature):
    partition = {"name": "column", "column": "Hospital", "as_feature": as_feature}
    federation = Federation(
        FederationConfig(dataset=table, partition=partition, clients_per_round=11)
    )
    assert federation.config.clients == 12
    assert [set(np.int64(doses(federation, c) + 0.1)) for c in range(12)] == [
        {h} for h in range(1, 13)
    ]
    assert ("hospital" in [column.name for column in federation.data.inputs.columns]) == as_feature


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 10}, "clients: the partition makes 12, not 10"),
        ({"clients_per_round": 13}, "clients_per_round: only 12"),
        ({"dataset": "digits"}, "no column 'hospital', since it is no table"),
        ({"partition": "folder"}, "needs a folder of images"),
    ],
)
def test_settings_that_contradict_the_data_are_refused(table, settings, message):
    given = {"dataset": table, "partition": {"name": "column", "column": "hospital"}}
    with pytest.raises(InputError, match=message):
        Federation(FederationConfig(**given | settings))


def test_a_run_stores_the_real_number_and_resumes(table, tmp_path, command):
    table.to_csv(file := tmp_path / "t.csv", index=False)
    given = {"dataset": file, "partition": {"name": "column", "column": "hospital"}}
    whole = scenarios.federate(FederationConfig(**given, rounds=3), tmp_path / "whole")
    scenarios.federate(FederationConfig(**given, rounds=1), out := tmp_path / "run")
    assert json.loads((out / "config.json").read_text())["clients"] == 12
    scenarios.federate(FederationConfig(**given, rounds=2), out, resume=True)
    command("federate", "--resume", "--rounds", "3", "--out", str(out))
    models = [(path / "model.safetensors").read_bytes() for path in (out, whole.path)]
    assert models[0] == models[1]

    table.assign(hospital=table.hospital[::-1].to_numpy()).to_csv(file, index=False)
    with pytest.raises(InputError, match="its data has changed"):
        scenarios.federate(FederationConfig(**given, rounds=4), out, resume=True)


def test_listed_rows_are_counted_in_the_users_own_table(table):
    lists = [np.flatnonzero(table.hospital <= 4), np.flatnonzero(table.hospital > 4).tolist()]
    federation = Federation(FederationConfig(dataset=table, partition=lists))
    for client, rows in enumerate(lists):
        kept = [row for row in rows if not federation.data.held_out[row]]
        np.testing.assert_allclose(doses(federation, client), table.dose[kept], rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 1], [2, 5000]], "client 1 has the row 5000, and the last is 1441"),
        ([[0, -1]], "client 0 has the row -1"),
        ([[0.5]], "whole row numbers"),
        ([[True, False]], "whole row numbers"),
        ([0, 1], "one list of whole row numbers"),
        ([[0, 0]], "the row 0 more than once"),
        ([[0], []], "client 1 has no rows"),
        ([], "no client has any rows"),
    ],
)
def test_any_partitions_result_is_checked(rows, message):
    class Fixed(Partition):
        decides_clients = True

        def split(self, data, clients, rng):
            return rows

    for partition in (rows, Fixed()):
        with pytest.raises(InputError, match=message):
            Federation(FederationConfig(partition=partition))


def test_a_partition_that_miscounts_is_refused_and_shared_rows_are_declared():
    class Two(Partition):
        def split(self, data, clients, rng):
            return [[0, 1], [1, 2]]

    with pytest.raises(InputError, match="rows to 2 clients, and there are 10"):
        Federation(FederationConfig(partition=Two()))
    (caveat,) = Federation(FederationConfig(partition=Two(), clients=2)).caveats
    assert "the same rows (1)" in caveat


@pytest.mark.parametrize("layout", ["client/class", "class/client"])
@pytest.mark.parametrize("test", [None, "class", "both"])
def test_each_sub_folder_is_a_client(tmp_path, layout, test):
    def save(top, pattern):
        for site, label, index in np.ndindex(3, 2, 5):
            below = pattern.replace("client", f"site{site}").replace("class", "ab"[label])
            (folder := top / below).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), 10 * site + label).save(folder / f"{site}{index}.png")

    save(tmp_path / "train" if test else tmp_path, layout)
    if test:
        save(tmp_path / "test", layout if test == "both" else "class")
    config = FederationConfig(dataset=tmp_path, partition={"name": "folder", "layout": layout})
    federation = Federation(config)
    assert (federation.config.clients, federation.data.class_names) == (3, ["a", "b"])
    for site, rows in enumerate(federation.shards):
        held = federation.data.train.subset(rows)
        assert held.images[:, 0, 0, 0].tolist() == (10 * site + held.labels).tolist()
        assert len(held) == (10 if test else 8)
