"""Models that remember things, or differ in dtype or output, in a federation."""

import pytest
import torch
from federations import tiny, trained
from safetensors.torch import load_file
from torch import nn

import scenarios
from harness import InputError, Observation
from harness.modalities.images.examples import ImageExamples


class Flat(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, images):
        return super().forward(images.flatten(1))


class Remembering(Flat):
    """Is `Flat` on its first training step, and something else on any later one."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []
        self.frozen = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("cache", None, persistent=False)

    def forward(self, images):
        if not self.training:
            return super().forward(images)
        past = self.calls + len(self.seen) + float(self.frozen) + (self.cache is not None)
        self.calls += 1
        self.seen.append(1)
        self.frozen.data += 1
        self.cache = images
        return super().forward(images) * (1 + past)


class Counting(Flat):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, images):
        self.steps = self.steps + self.training
        return super().forward(images)


class WithAuxiliary(Flat):
    def forward(self, images):
        scores = super().forward(images)
        return (scores, scores) if self.training else scores


def test_nothing_passes_from_one_client_to_the_next(tmp_path):
    found = trained(tmp_path / "a", model=Remembering)
    assert found.pop("frozen") == 0
    torch.testing.assert_close(found, trained(tmp_path / "b", model=Flat), rtol=0, atol=0)


def test_a_client_that_raises_half_way_leaves_nothing_behind(tmp_path):
    def failing_once(base):
        pending = [RuntimeError("half way")]

        def fail(module, inputs, output):
            if output.requires_grad and pending:
                raise pending.pop()

        def factory():
            model = base()
            model.register_forward_hook(fail)
            return model

        return factory

    found = trained(tmp_path / "a", model=failing_once(Remembering))
    expected = trained(tmp_path / "b", model=failing_once(Flat))
    assert list(scenarios.RunFolder(tmp_path / "a").rounds()[0]["failures"]) == ["0"]
    assert torch.equal(found["weight"], expected["weight"])


def test_a_buffer_that_is_reassigned_travels_and_is_averaged(tmp_path):
    assert trained(tmp_path, model=Counting, training={"epochs": 3})["steps"] == 6


def test_a_tuple_of_outputs_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="in train mode it returns a tuple"):
        trained(tmp_path / "run", model=WithAuxiliary)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_model_trains_in_its_own_dtype(dtype, tmp_path):
    found = trained(tmp_path / "a", model=lambda: Flat().to(dtype))["weight"]
    assert found.dtype == dtype
    expected = trained(tmp_path / "b", model=Flat)["weight"]
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=4e-3)


def test_a_float64_message_replays_and_a_bfloat16_one_is_refused(tmp_path):
    config = tiny(model=lambda: Flat().double(), rounds=1, capture={"rounds": [1]})
    (file,) = scenarios.federate(config, tmp_path / "a").observations()
    seen = Observation.load(file, model=Flat().double())
    truth = load_file(tmp_path / "a" / "truth" / file.name)
    examples = ImageExamples(truth["inputs"].double(), truth["labels"], seen.inputs)
    torch.testing.assert_close(seen.training.replay(seen.model, examples), seen.update)
    with pytest.raises(InputError, match="capture: a bfloat16"):
        trained(tmp_path / "b", model=lambda: Flat().bfloat16(), capture={"rounds": [1]})
