import pytest

from harness import DEFENCES, Defence, FederationConfig, InputError
from harness.core.errors import MissingExtraError, import_extra
from harness.core.registry import Component, Registry


class Tool(Component):
    size: int = 1


def test_names_take_any_case_and_a_duplicate_is_refused():
    tools = Registry("tool", Tool)
    tools.register("hammer")(Tool)
    assert tools.build("HAMMER", size=3) == Tool(size=3)
    with pytest.raises(InputError, match="already registered"):
        tools.register("Hammer")(Tool)
    with pytest.raises(InputError, match="Did you mean 'hammer'"):
        tools.build("hamer")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"round": 3}, "round: no such setting. Did you mean 'rounds'"),
        ({"learning_rate": 3}, "Did you mean 'training.optimizer.learning_rate'"),
        ({"compressor": {"name": "topk", "ratio": 2}}, "compressor.ratio: must be less than"),
        ({"compressor": {"name": "dense", "ratio": 0.1}}, "compressor.ratio: no such setting"),
        ({"compressor": {"ratio": 0.1}}, "compressor.ratio: .*The compressor here is 'dense'"),
        ({"clients": True}, "clients: True is not"),
        ({"clients": 3, "clients_per_round": 4}, "clients_per_round: there are only 3"),
        ({"rounds": 2, "capture": {"rounds": [3]}}, "capture.rounds: the run has only 2"),
        ({"capture": {"clients": [0]}}, "capture.rounds: say in which"),
    ],
)
def test_a_mistake_names_its_key(settings, message):
    with pytest.raises(InputError, match=message):
        FederationConfig(**settings)


def test_a_config_survives_json():
    config = FederationConfig(compressor={"name": "TopK", "ratio": 0.2}, max_examples="None")
    assert FederationConfig(**config.model_dump(mode="json")) == config


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[optim\]"'):
        import_extra("not_installed_anywhere", "optim", "This")


def test_a_program_keeps_a_name_that_became_built_in_after_the_first_release(monkeypatch):
    class Mine(Defence):
        def apply(self, update, generator):
            return update

    monkeypatch.setitem(DEFENCES._registered, "prune", DEFENCES["prune"])
    with pytest.warns(UserWarning, match="replaces the built-in"):
        DEFENCES.register("Prune")(Mine)
    assert type(DEFENCES.build("prune")) is Mine
    for name in ("prune", "clip"):
        with pytest.raises(InputError, match="already registered"):
            DEFENCES.register(name)(Mine)
