"""Make a problem smaller where not even a few iterations on it would fit the time.

An attack's `seconds` include its preparation, but not scoring or the report. It aims to end within
20% or two seconds of them. Matching first times one gradient of a few images. If even a few
iterations would not fit, it takes these measures in turn:

1. It takes the client's steps for one long step, at the surrogate point.
2. It attempts only some of the images, and the rest come back grey.
3. If two iterations on one image would overrun, it refuses, and names a time that would do.

The closed form and the graph attacks take the steps for one if there are over 100, and over 50 for
each second. No single gradient or factorisation is cut short, so a very large model can still
overrun a budget of a few seconds.

A message of over 4,096 images or rows, or of over 100,000 local steps, is refused at once. So is
one whose estimated memory is past the limit. The estimate counts the pixels, what autograd keeps of
each image and the weights of each replayed step, or for a graph the pairs of nodes.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from harness.core.errors import InputError
from harness.modalities.images.examples import ImageExamples

from ...attack import Budget
from ...replay import Replay
from ...steps import as_one_step, surrogate_model
from ..errors import linear_loss
from .problem import Problem

_LEAST_ITERATIONS = 4
"""Preparing and judging a search take about as long as two, and two more make a start."""
_WANTED_ITERATIONS = 10
_GRADIENTS_IN_AN_ITERATION = 3
_NEGLIGIBLE = 0.02
"""Nominal seconds that fit any budget, even on a machine that is twenty times slower."""
_PROBE_SECONDS = 0.1


def in_time(problem: Problem, cost: Callable[[Problem], float], budget: Budget) -> Problem:
    """`problem`, or else the same update as one step, of only some of its images if need be.

    Args:
        problem: The whole one.
        cost: The nominal seconds of one iteration on a problem.
        budget: Its clock times the model, to turn those into real seconds.
    """
    replay = problem.nominal_seconds(replayed=True)
    if budget.seconds is None or max(cost(problem), replay) < _NEGLIGIBLE:
        return problem
    slowness = _slowness(problem, budget)
    left = max(budget.seconds - budget.elapsed(), 0.0)
    affordable = (left + 1) / slowness - _LEAST_ITERATIONS * cost(problem)
    # Reading the labels may rehearse the client's steps, for about as long as two replays.
    if affordable >= 2 * replay:
        return problem
    short = problem.smaller(as_one_step(problem.observation))
    if affordable >= 2 * short.nominal_seconds(replayed=True):
        problem.labels = short.labels
        return problem
    short.origin = surrogate_model(problem.observation)
    if (_LEAST_ITERATIONS + 2) * cost(short) * slowness <= left + 1:
        return short
    count = int(problem.inputs.count * left / (_WANTED_ITERATIONS * cost(short) * slowness))
    short = _first_images(short, max(count, 2 if problem.normalises_by_batch else 1))
    if 2 * (each := cost(short) * slowness) > 1.2 * left + 2:
        raise InputError(
            f"seconds: one iteration on this model takes about {each:.1f} s, so "
            f"{budget.seconds:.2g} s cannot be kept. Give {math.ceil(20 * each)} or more."
        )
    return short


def _first_images(problem: Problem, count: int) -> Problem:
    """The update is a mean over the images, so a few with the same mean can stand for them."""
    seen = problem.observation
    if count >= problem.inputs.count:
        return problem
    labels = None if seen.labels is None else seen.labels[:count]
    inputs = problem.inputs.with_count(count)
    return problem.smaller(
        replace(seen, inputs=inputs, labels=labels, statistics=None, clients=None)
    )


@torch.no_grad()
def _slowness(problem: Problem, budget: Budget) -> float:
    """Real seconds for each nominal one, from the gradient of a few images."""
    fraction = _PROBE_SECONDS / problem.nominal_seconds(replayed=False)
    count = min(max(int(fraction * problem.inputs.count), 2), problem.inputs.count)
    pixels = problem.noise(torch.Generator().manual_seed(0), count=count)
    examples = ImageExamples(
        pixels, pixels.new_ones(count, sum(problem.head_widths)), problem.inputs
    )
    replay, times = Replay(problem.observation, model=problem.model, loss_fn=linear_loss), []
    for _ in range(2):  # The first call also sets up the kernels.
        start = budget.clock()
        replay.gradient(examples)
        times.append(budget.clock() - start)
    nominal = problem.nominal_seconds(replayed=False, count=count)
    return max(_GRADIENTS_IN_AN_ITERATION * min(times), 1e-6) / nominal
