"""What it takes to be called a leak, and to resist, on results that are written out here."""

import pytest

import attacks
from scenarios.audits.verdicts import NOT_MODELLED, tallies
from scenarios.studies.verdicts import Evidence, judged

ROLES = (None, "scale-invariant", "labels granted")


def result(message, role=None, psnr=12, size=None, crafted=False, **others):
    is_broken = psnr > 15
    image = {"psnr": psnr, "ssim": 0, "baseline_psnr": 12, "baseline_ssim": 0}
    finding = {"figure": psnr, "baseline": 12, "broken": is_broken, "caveat": None, "details": {}}
    facts = {"probe": bool(size), "size": size, "clients": 1, "crafted": crafted, "noun": "image"}
    return {
        "run": "a",
        "observation": f"{message}-{size}-{crafted}",
        "message": facts,
        "settings": {"seed": 0} | ({"role": role} if role else {}),
        "method": "matching",
        "modality": "images",
        "classes": 10,
        "scores": {"images": [image | {"identified": is_broken}], "pool_size": 500},
        "audits": {"content": finding | {"measure": ""}},
    } | others


def portfolio(roles=ROLES, **settings):
    return [result(message, role, **settings) for role in roles for message in range(4)]


def verdict(results, control=None, question="content", has_failures=False):
    control = Evidence.of(control or portfolio([None], psnr=40), False)
    return judged(question, Evidence.of(results, has_failures), control)


def test_three_failed_attacks_and_a_broken_control_are_resisted():
    assert verdict(portfolio())["verdict"] == "resisted this attack"


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        (portfolio(ROLES[:2]), "labels granted"),
        (portfolio(ROLES[::2]), "scale-invariant"),
        (portfolio(explanation={"truth_advantage": 5}), "explains the message far better"),
        (portfolio(explanation={"caveat": NOT_MODELLED}), "could not model"),
        (portfolio(caveats=["It has no stand-in."]), "no stand-in"),
        ([*portfolio()[1:], result(0, psnr=18)], "luck"),
        ([r for r in portfolio() if r["observation"][0] != "0"], "Fewer messages"),
        (portfolio(size=8), "not captured here"),
    ],
)
def test_anything_less_is_inconclusive(results, reason):
    said = verdict(results)
    assert said["verdict"] == "inconclusive"
    assert reason in said["why"]


def test_a_failed_seed_or_a_whole_control_decides_nothing():
    assert "seed failed" in verdict(portfolio(), has_failures=True)["why"]
    assert "did not break the control" in verdict(portfolio(), portfolio())["why"]


def test_one_attack_that_fits_as_well_as_the_truth_clears_the_search():
    stuck = portfolio(ROLES[:2], explanation={"truth_advantage": 5})
    assert verdict(stuck + portfolio(ROLES[2:]))["why"] is None


def test_a_failed_search_also_leaves_an_audit_with_its_own_attack_open():
    def tested(results, auc):
        details = {"auc": auc, "members": 100, "non_members": 100, "null_variance": 0.002}
        finding = results[0]["audits"]["content"] | {"details": details}
        return [r | {"audits": {"membership": finding}} for r in results]

    control = tested(portfolio([None]), 0.9)
    assert verdict(tested(portfolio([None]), 0.5), control, "membership")["why"] is None
    stuck = tested(portfolio([None], explanation={"truth_advantage": 5}), 0.5)
    assert "search failed" in verdict(stuck, control, "membership")["why"]


def test_a_further_attack_decides_the_verdict_and_not_the_figure():
    said = verdict(portfolio(ROLES[:2]) + portfolio(ROLES[2:], psnr=50))
    assert (said["verdict"], said["how"]) == ("leaks", "messages that arrived (labels granted)")
    assert said["figure"]["mean"] == 12


def test_clients_too_large_to_rebuild_leave_the_verdict_to_their_side_messages():
    control = portfolio() + portfolio([None], psnr=40, size=8)
    said = verdict(portfolio() + portfolio(size=8), control)
    assert (said["verdict"], said["on"]) == ("resisted this attack", "side messages of 8 images")
    assert [kind["verdict"] for kind in said["kinds"]] == ["inconclusive", "resisted this attack"]


def test_chosen_weights_have_a_verdict_of_their_own():
    results = portfolio() + portfolio([None], psnr=90, size=8, crafted=True)
    assert verdict(results)["verdict"] == "resisted this attack"
    assert verdict(results, question="crafted_content")["verdict"] == "leaks"
    failed = portfolio(size=8, crafted=True)
    assert verdict(failed, results, "crafted_content")["verdict"] == "inconclusive"


def test_attacks_and_kinds_of_message_share_the_luck(register):
    allowed = []

    class Counting(attacks.Audit):
        def score(self, case): ...

        def leaks(self, series):
            allowed.append(series.luck)
            return False

    register(attacks.AUDITS, counting=Counting)
    results = portfolio() + portfolio(size=1) + portfolio([None], size=8)
    tallies("counting", [r | {"audits": {"counting": r["audits"]["content"]}} for r in results])
    assert allowed == pytest.approx([0.01 / 9] * 7)
