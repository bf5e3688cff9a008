"""`metamonkey audit`, from a run folder to its paragraph and page."""

import html
import json

import pytest
import torch

import attacks
import harness
import scenarios
from harness.channel.defences import GaussianNoise

SMALL = {"model": {"name": "mlp", "widths": [64]}, "clients": 10, "rounds": 1}


def audited(command, folder, **settings):
    scenarios.federate(harness.FederationConfig(**SMALL | settings), folder)
    paragraph = command("audit", folder, "--seconds", 0.2).partition("\n")[0]
    assert paragraph in html.unescape((folder / "report.html").read_text("utf-8"))
    return paragraph


def roles(folder):
    stored = (json.loads(file.read_text()) for file in folder.glob("attacks/*/result.json"))
    return sorted((own["observation"], own["settings"].get("role", "")) for own in stored)


@pytest.mark.slow
def test_whole_clients_leak_membership_and_their_side_messages_content(
    command, tmp_path, monkeypatch
):
    said = audited(command, tmp_path, capture={"rounds": [1], "count": 2, "probes": [2]})
    assert said.startswith("A server that follows the protocol learns the content from side mess")
    assert "the membership from messages that arrived" in said
    assert "Nothing is guaranteed against the server." in said
    # The further attacks go only to the messages that have not leaked.
    assert {role for name, role in roles(tmp_path) if "probe" in name} == {""}
    assert len({role for name, role in roles(tmp_path) if "probe" not in name}) == 3

    # A message may be broken by luck, so whether the search failed is asked of those too.
    stored = [json.loads(file.read_text()) for file in tmp_path.glob("attacks/*/result.json")]
    broken = [own for own in stored if own["audits"]["content"].get("broken")]
    assert broken
    assert all("truth_advantage" in own["explanation"] for own in broken)

    monkeypatch.delattr(attacks, "invert")
    assert command("audit", tmp_path, "--seconds", 0.2).startswith(said)


def test_a_sum_and_a_server_that_chooses_the_weights_are_named(command, tmp_path):
    capture = {"rounds": [1], "count": 3, "sum": True, "server": "crafted"}
    said = audited(command, tmp_path, max_examples=2, capture=capture)
    assert "A server that chooses the weights learns the content" in said
    assert "sum of 3 clients" in said


def test_strong_noise_leaks_nothing_and_is_not_called_private(command, tmp_path):
    defences = ["clip", {"name": "noise", "std": 10}]
    said = audited(command, tmp_path, max_examples=1, defences=defences, capture={"rounds": [1]})
    assert "was not shown to learn the content" in said
    assert "no proof" in said
    assert "Against the server, each client has an epsilon of 0.7" in said


def test_an_epsilon_that_the_membership_test_beats_is_doubted(command, tmp_path, register):
    class Seeded(GaussianNoise):
        def apply(self, update, generator):
            return super().apply(update, torch.Generator().manual_seed(0))

        distortion, privacy_event = GaussianNoise.distortion, GaussianNoise.privacy_event

    register(harness.DEFENCES, seeded=Seeded)
    defences = ["clip", {"name": "seeded", "std": 10}]
    capture = {"rounds": [1], "probes": [1]}
    said = audited(command, tmp_path, max_examples=16, defences=defences, capture=capture)
    assert "covers the messages that arrived, and no side message" in said
    assert "epsilon of 0.7" in said
    assert "did better than the local epsilon allows" in said


def test_labels_that_were_all_found_are_not_passed_over(command, tmp_path):
    said = audited(command, tmp_path, max_examples=1, capture={"rounds": [1]})
    assert "found the labels of some messages, but of too few to rule out luck" in said
    assert "luck may explain it" in (tmp_path / "report.html").read_text("utf-8")


def test_a_run_with_no_messages_still_has_its_epsilon_checked(command, tmp_path):
    said = audited(command, tmp_path, privacy={"epsilon": 4, "clip": 0.3})
    assert said.startswith("No message was captured")
    checked = json.loads((tmp_path / "epsilon.json").read_text())
    assert checked["estimated"] == pytest.approx(4, rel=0.15)
    assert checked["summary"] in said


def test_a_message_too_large_to_attack_gives_the_reason(command, tmp_path, monkeypatch):
    monkeypatch.setattr("attacks.images.size.MAX_IMAGES", 100)
    said = audited(command, tmp_path, capture={"rounds": [1]})
    assert "The audit of content does not apply. The message holds 14" in said


def test_an_attack_that_diverges_leaves_the_other_audits_standing(command, tmp_path, monkeypatch):
    def diverge(*_, **__):
        raise harness.RunError("Every restart ended in NaN.")

    monkeypatch.setattr(attacks, "invert", diverge)
    said = audited(command, tmp_path, capture={"rounds": [1]})
    assert "The audit of content does not apply. Every restart ended in NaN." in said
    assert "learns the membership" in said


def test_only_a_run_with_messages_of_its_own_is_taken(refused, tmp_path):
    assert "not a run folder" in refused("audit", tmp_path)
    assert "seconds" in refused("audit", tmp_path, "--seconds", 0)
