"""The check on the epsilon of a stored run."""

import json

import pytest
from federations import tiny

import scenarios
from harness.flower.aggregator import flower
from harness.privacy import central
from harness.privacy.mechanisms import noised
from scenarios.audits import epsilon as audit
from scenarios.audits.epsilon import epsilon_check, stored_check

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:opacus", "ignore::RuntimeWarning:opacus"
)
PRIVATE = {"privacy": {"noise_multiplier": 1.5, "clip": 0.3}, "clients": 60, "clients_per_round": 3}


def contents(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_it_is_measured_once_changes_nothing_and_lapses_with_the_run(tmp_path, monkeypatch):
    run = scenarios.federate(tiny(**PRIVATE), tmp_path)
    before = contents(run)
    assert stored_check(run) is None
    result = epsilon_check(run)
    assert result["consistent"] is True
    assert result["faults"] == []
    assert result["claimed"] == run.rounds()[-1]["central_epsilon"]
    assert result["estimated"] == pytest.approx(result["claimed"], rel=0.05)
    assert contents(run).items() - before.items() == {
        (tmp_path / "epsilon.json", (tmp_path / "epsilon.json").read_bytes())
    }
    monkeypatch.setattr(audit, "check_epsilon", None)
    assert epsilon_check(run) == stored_check(run) == result
    assert (
        stored_check(scenarios.federate(tiny(**PRIVATE, rounds=3), tmp_path, resume=True)) is None
    )


def test_it_is_measured_again_on_request_or_if_its_record_is_damaged(tmp_path):
    run, file = scenarios.federate(tiny(**PRIVATE, rounds=1), tmp_path), tmp_path / "epsilon.json"
    result, stored = epsilon_check(run), json.loads(file.read_text())
    file.write_text(json.dumps(stored | {"caveats": None}))
    assert stored_check(run) is None
    file.write_text(json.dumps(stored | {"summary": "Of older code."}))
    assert epsilon_check(run, overwrite=True) == result


@pytest.mark.parametrize(("share", "fault"), [(0.25, "too small"), (0, "is missing")])
def test_a_fault_in_the_mechanism_is_found(tmp_path, monkeypatch, share, fault):
    monkeypatch.setattr(central, "noised", lambda t, std, stream: noised(t, share * std, stream))
    run = scenarios.federate(tiny(**PRIVATE, rounds=1), tmp_path)
    (tmp_path / "epsilon.json").write_text("{")
    result = epsilon_check(run)
    assert result["consistent"] is False
    assert fault in result["summary"]
    assert (result["estimated"] is None) == (share == 0)
    assert json.loads(json.dumps(result, allow_nan=False)) == stored_check(run)


@pytest.mark.parametrize(
    ("strategy", "why"),
    [
        ("fedavg", "no central privacy"),
        (
            flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0.1, 1, 4),
            "harness.check_epsilon",
        ),
    ],
)
def test_it_says_why_it_does_not_apply(tmp_path, strategy, why):
    run = scenarios.federate(tiny(strategy=strategy, rounds=1), tmp_path)
    result = epsilon_check(run)
    assert list(result) == ["not_applicable"]
    assert why in result["not_applicable"]
    assert stored_check(run) == result
