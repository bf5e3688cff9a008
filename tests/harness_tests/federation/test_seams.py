"""Client algorithms, defences, aggregators and cohorts that are written outside the package."""

from dataclasses import replace

import pytest
import torch
from federations import tiny, trained, weights_of
from torch.nn.functional import cross_entropy

import harness
import meta
import scenarios
from harness import ClientResult, InputError, Observation
from harness.federation.federation import Federation

DP_SGD = {"max_examples": None, "training": {"batch_size": 200, "rule": "dp-sgd"}}
CLIP, NOISE = {"name": "clip", "norm": 0.1}, {"name": "noise", "std": 0.1}


@harness.ALGORITHMS.register("test-averaged")
class Averaged(harness.ClientAlgorithm):
    """Sends the mean of all its updates so far, and its latest one beside that."""

    def initial_extras(self, weights):
        return {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def client_update(self, broadcast, state, examples, context):
        def corrected(weights, gradient):
            return {name: grad + broadcast.extras[name] for name, grad in gradient.items()}

        latest = context.train(broadcast.weights, examples, corrected)
        total = {name: t + state.get(name, 0) for name, t in latest.items()}
        update = {name: t / context.round for name, t in total.items()}
        return ClientResult(update, latest, total, {"number": context.client})


def captured(folder, **settings):
    config = tiny(capture={"rounds": [1, 2], "count": 4}, **settings)
    run = scenarios.federate(config, folder)
    return run, [Observation.load(file) for file in run.observations()], Federation(config)


def test_state_extras_and_metrics_go_where_they_should(tmp_path):
    run, seen, federation = captured(tmp_path, strategy="test-averaged")
    first, second = seen[1], seen[5]
    for name in first.update:
        torch.testing.assert_close(
            second.update[name], (first.extras[name] + second.extras[name]) / 2
        )
        mean = sum(one.extras[name] for one in seen[:4]) / 4
        torch.testing.assert_close(second.broadcast_extras[name], mean)
    replayed = second.replay(federation.draw(1, 2))
    torch.testing.assert_close(replayed["extras/0.weight"], second.extras["0.weight"])
    assert "state from earlier rounds" in second.caveats[0]
    row = run.rounds()[0]
    assert row["bytes_up"] == sum(len(one.payload) for one in seen[:4])
    assert row["client_metrics"] == {"number": 1.5}


def test_an_algorithm_with_state_resumes_exactly(tmp_path):
    trained(tmp_path / "a", strategy="test-averaged", clients_per_round=3)
    settings = {"strategy": "test-averaged", "clients_per_round": 3, "rounds": 4}
    resumed = scenarios.federate(tiny(**settings), tmp_path / "a", resume=True)
    torch.testing.assert_close(
        weights_of(resumed), trained(tmp_path / "b", **settings), rtol=0, atol=0
    )


def test_one_clip_covers_the_update_and_the_extras(tmp_path):
    seen = captured(tmp_path, strategy="test-averaged", defences=[CLIP | {"norm": 1e-3}])[1][0]
    both = torch.cat([t.flatten() for t in (*seen.update.values(), *seen.extras.values())])
    assert both.norm().item() == pytest.approx(1e-3)


def test_local_weights_never_travel_and_keep_training(tmp_path):
    class OwnHead(harness.ClientAlgorithm):
        def local_weights(self, model):
            return ["6.weight", "6.bias"]

    with pytest.warns(UserWarning, match="keep some weights"):
        run, seen, federation = captured(
            tmp_path, strategy=OwnHead(), partition="shards", max_examples=None, personalisation={}
        )
    assert "6.weight" not in seen[0].update
    assert weights_of(run)["6.weight"].equal(federation.new_model()[6].weight)
    assert run.rounds()[-1]["unadapted_accuracy"] > run.rounds()[-1]["accuracy"] + 0.3


@harness.DEFENCES.register("test-stages")
class Staged(harness.Defence):
    """Dims the batch, adds the loss gradient at half the weights, and sends the update negated."""

    def defend_batch(self, inputs, targets, generator):
        return inputs / 2, targets

    def defend_gradient(self, gradient, step):
        halved = {name: weight / 2 for name, weight in step.weights.items()}
        more = meta.LossGradient(step.model, step.loss_fn)(halved, (step.inputs, step.targets))
        return {name: grad + more[name] for name, grad in gradient.items()}

    def apply(self, update, generator):
        return self.stand_in(update)

    def stand_in(self, update):
        return {name: -tensor for name, tensor in update.items()}

    decode_update = stand_in


def test_a_defences_stages_compose_and_are_replayed(tmp_path):
    _, seen, federation = captured(tmp_path, defences=["test-stages", "test-stages"])
    inputs, labels = federation.draw(0, 1).batch()

    def gradient(scale):
        weights = {name: scale * weight for name, weight in seen[0].model.named_parameters()}
        loss = cross_entropy(torch.func.functional_call(seen[0].model, weights, inputs / 4), labels)
        return torch.autograd.grad(loss, weights["0.weight"])[0]

    torch.testing.assert_close(seen[0].update["0.weight"], 0.1 * (gradient(1) + 2 * gradient(0.5)))
    torch.testing.assert_close(seen[0].replay(federation.draw(0, 1)), seen[0].update)


def test_the_server_decodes_what_a_defence_encoded(tmp_path):
    class Negated(Staged):
        defend_batch, defend_gradient = (
            harness.Defence.defend_batch,
            harness.Defence.defend_gradient,
        )

    found = trained(tmp_path / "a", defences=[Negated()])
    torch.testing.assert_close(found, trained(tmp_path / "b"), rtol=0, atol=0)


def test_a_defence_with_no_stage_is_refused():
    class Misspelt(harness.Defence):
        def aply(self, update, generator):
            return update

    with pytest.raises(InputError, match="Misspelt does nothing"):
        Misspelt()


class OwnClip(harness.DEFENCES["clip"]):
    pass


class DeclaredClip(OwnClip):
    def privacy_event(self):
        return harness.Clipping(self.norm)


class Declared(Averaged):
    def privacy_event(self):
        return harness.PostProcessing()


@pytest.mark.parametrize(
    ("settings", "like", "reason"),
    [
        ({"defences": [DeclaredClip(norm=0.1), NOISE]}, {"defences": [CLIP, NOISE]}, None),
        ({"defences": [CLIP, NOISE], "strategy": Averaged()}, {"defences": [CLIP, NOISE]}, None),
        ({"defences": [Staged(), CLIP, NOISE]}, {"defences": [CLIP, NOISE]}, None),
        ({"strategy": Declared(), **DP_SGD}, DP_SGD, None),
        ({"defences": [OwnClip(), NOISE]}, None, "unless a clip"),
        ({"defences": [CLIP, Staged(), NOISE]}, None, "unless a clip"),
        ({"defences": [Staged()], **DP_SGD}, None, "sees whole batches"),
        ({"strategy": Averaged(), **DP_SGD}, None, "does not declare"),
    ],
)
def test_epsilon_follows_from_what_components_declare(settings, like, reason, tmp_path):
    (row,) = scenarios.federate(tiny(rounds=1, **settings), tmp_path / "a").rounds()
    if reason:
        assert (row["epsilon"], reason in row["no_epsilon"]) == (None, True)
    else:
        (expected,) = scenarios.federate(tiny(rounds=1, **like), tmp_path / "b").rounds()
        assert row["epsilon"] == expected["epsilon"] > 0


def test_an_aggregator_keeps_its_memory_across_a_resume(tmp_path):
    class Momentum(harness.AGGREGATORS["mean"]):
        def finish(self, total, server):
            last = server.memory or dict.fromkeys(server.weights, 0)
            step = {name: 0.9 * last[name] + t / total.weight for name, t in total.update.items()}
            weights = {name: weight - step[name] for name, weight in server.weights.items()}
            return replace(server, weights=weights, memory=step)

    trained(tmp_path / "a", strategy=Momentum())
    resumed = scenarios.federate(tiny(strategy=Momentum(), rounds=4), tmp_path / "a", resume=True)
    expected = trained(tmp_path / "b", strategy="fedavgm", rounds=4)
    torch.testing.assert_close(weights_of(resumed), expected)


def test_the_order_in_which_clients_run_does_not_matter(tmp_path):
    @harness.COHORTS.register("test-backwards")
    class Backwards(harness.Cohort):
        def run(self, client, calls):
            return reversed([client(call) for call in list(calls)[::-1]])

    found = trained(tmp_path / "a", engine="test-backwards", clients_per_round=3)
    torch.testing.assert_close(found, trained(tmp_path / "b", clients_per_round=3), rtol=0, atol=0)
    with pytest.raises(InputError, match="engine: There is no engine named 'rey'"):
        trained(tmp_path / "c", engine="rey")
