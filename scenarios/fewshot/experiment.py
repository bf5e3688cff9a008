"""A config made real: its tasks and its learner, and how well the one does on the other."""

import math
from collections import defaultdict

import torch
from scipy.special import stdtrit
from torch import Tensor, nn

from harness.core.devices import usable_device
from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed, torch_stream
from harness.data.dataset import data_root
from harness.models.sizes import build_within_memory, size_settings
from meta import MetaLearner

from .config import MamlConfig
from .sizes import EVALUATED_AT_ONCE, check_sizes
from .tasks import Pair, Split


class Experiment:
    """The tasks and the learner that a `MamlConfig` describes, for use in your own code.

    Building one checks the settings against the data and the model, and trains nothing. A `split`
    is "train", "validation" or "test".

    Attributes:
        config: The settings.
        learner: The `meta.MetaLearner`. Load a run's `model.safetensors` into it to use that run.
    """

    def __init__(self, config: MamlConfig) -> None:
        self.config = config
        self.device = usable_device(config.device)
        self.tasks = config.dataset.load(data_root(config.data), config.task_shape)
        self.learner = self.new_learner()
        self.batch_norm = self.learner.batch_norm if config.model.has_batch_norm else None

    def new_learner(self) -> MetaLearner:
        """An untrained learner, with the starting weights that the seed gives."""
        config = self.config

        def seeded() -> nn.Module:
            with borrowed_torch_generator(derive_seed(config.seed, "model")):
                return config.model.build(self.tasks.input_shape, self.tasks.outputs)

        sizes = [*size_settings(config.model), "the size of the inputs"]
        is_ours = type(config.model).__module__.startswith(f"{__package__}.")
        model = build_within_memory(seeded, f"Lower {' or '.join(sizes)}.", rehearse=is_ours)
        check_sizes(config, self.tasks, model, self.device)
        try:
            learner = config.algorithm.build(
                model,
                self.tasks.loss,
                lr=config.inner_lr,
                steps=config.steps,
                inner=config.inner,
                compile=config.compile,
                **({"batch_norm": config.batch_norm} if config.batch_norm else {}),
            )
        except ValueError as error:
            raise InputError(f"algorithm: {error}") from None
        return learner.to(self.device)

    def sample(self, split: Split, count: int, index: int) -> tuple[Pair, Pair]:
        """A split's batch number `index`, which depends on nothing that was drawn before it.

        It is the pair `(support, query)` for `count` tasks. On a graph, each task is a PyG graph.
        """
        support, query = self.tasks.sample(split, count, self._generator(split, index))
        return self._moved(support), self._moved(query)

    def batch(self, split: Split, count: int, index: int) -> tuple[Pair, Pair]:
        """The same tasks as `sample`, with those on a graph stacked so that they run as one."""
        stacked = self.tasks.stacked(split, count, self._generator(split, index))
        if stacked is None:
            return self.sample(split, count, index)
        return self._moved(stacked[0]), self._moved(stacked[1])

    def evaluate(self, split: Split, count: int, steps: int) -> dict[str, float | None]:
        """Each score's mean and 95% interval, on the first `count` tasks after `steps` steps."""
        summary = {}
        for name, values in self.scores(split, count, steps).items():
            summary[name], summary[f"{name}_ci95"] = mean_and_interval(values)
        return summary

    def scores(self, split: Split, count: int, steps: int) -> dict[str, Tensor]:
        """Each task's scores, on the CPU. Use them to compare two learners on the same tasks."""
        self.learner.eval()
        scores = defaultdict(list)
        for index, start in enumerate(range(0, count, EVALUATED_AT_ONCE)):
            size = min(EVALUATED_AT_ONCE, count - start)
            outputs, targets = self._predicted(*self.batch(split, size, index), steps)
            # Scores may be float64, which some devices lack.
            for name, values in self.tasks.scores(outputs.cpu(), targets.cpu()).items():
                scores[name].append(values)
        return {name: torch.cat(parts) for name, parts in scores.items()}

    def _generator(self, split: Split, index: int) -> torch.Generator:
        return torch_stream(self.config.seed, f"{split} tasks", index)

    def _predicted(self, support: Pair, query: Pair, steps: int) -> tuple[Tensor, Tensor]:
        """The outputs and the targets of the queries, each with a leading task dimension."""
        if isinstance(query, tuple):
            return self.learner.predict(support, query[0], steps), query[1]
        outputs = self.learner.predict(support, [inputs for inputs, _ in query], steps)
        return torch.stack(outputs), torch.stack([targets for _, targets in query])

    def _moved(self, pair: Pair) -> Pair:
        if isinstance(pair, list):
            return [(inputs.to(self.device), targets.to(self.device)) for inputs, targets in pair]
        return pair[0].to(self.device), pair[1].to(self.device)


def mean_and_interval(values: Tensor) -> tuple[float | None, float | None]:
    """The mean and the half-width of Student's 95% interval, or None if a value is not finite."""
    if not values.isfinite().all():
        return None, None
    values, count = values.double(), len(values)
    quantile = float(stdtrit(count - 1, 0.975))
    return values.mean().item(), quantile * values.std().item() / math.sqrt(count)
