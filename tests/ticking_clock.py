"""Importing this gives a `Budget`, in place of a real clock, one that moves only when it is read.

So `seconds` buy an attack the same work on any machine and under any load. A test that needs
another pace passes its own clock. A study's workers can load this file as a plug-in.
"""

import itertools
import time

from attacks.attack import Budget

TICK = 2**-7
"""Seconds. A power of two, so that a difference of readings is exact."""


class Ticking:
    def __init__(self, stands_for):
        self.stands_for, self._readings = stands_for, itertools.count()

    def __call__(self):
        return TICK * next(self._readings)


def _start_ticking(budget, *arguments, start=Budget.__init__, **keywords):
    start(budget, *arguments, **keywords)
    if budget.clock in (time.monotonic, time.process_time):
        start(budget, budget.seconds, budget._progress, Ticking(budget.clock))


Budget.__init__ = _start_ticking
