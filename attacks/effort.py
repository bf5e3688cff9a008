"""When to stop: by the clock if there is a time budget, else by a count that repeats exactly."""

from collections.abc import Callable

from .attack import Budget

Stop = Callable[[float], bool]
"""Is told the nominal seconds of a piece of work, and says whether to stop."""


class Effort:
    """Work is counted in nominal seconds, from the sizes of the tensors and never from a clock."""

    def __init__(self, budget: Budget, work: float) -> None:
        self._budget, self._work, self._done = budget, work, 0.0
        self.steps = 0
        self.interrupted = False

    def progress(self) -> float:
        seconds = self._budget.seconds
        return self._budget.elapsed() / seconds if seconds else self._done / self._work

    def spent(self) -> bool:
        return self.interrupted or self.progress() >= 1

    def prelude(self, fraction: float) -> Stop:
        """For a stage before the fits: it may take `fraction` of the time, or add as much work."""
        done = 0.0

        def stop(cost: float) -> bool:
            nonlocal done
            done += cost
            return (
                self.progress() > fraction if self._budget.seconds else done > fraction * self._work
            )

        return stop

    def affordable(self, steps: int, cost: float) -> int:
        """At most `steps`, and few enough that a fit can cool down before the end."""
        left = (1 - self.progress()) * (self._budget.seconds or self._work)
        return max(1, min(steps, max(20, int(left / cost))))

    def spend(self, cost: float) -> bool:
        """Count one step, and say whether it was the last."""
        self._done += cost
        self.steps += 1
        self._budget.report(self.progress())
        return self.spent()
