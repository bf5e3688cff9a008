"""Importing this gives every `Budget` a clock that moves only when it is read.

So `seconds` buy an attack the same work on any machine and under any load. A test that needs
another pace passes its own clock. A study's workers can load this file as a plug-in.
"""

import itertools

from attacks.attack import Budget

TICK = 2**-7
"""Seconds. A power of two, so that a difference of readings does not depend on earlier tests."""

_readings = itertools.count()
*_others, PRODUCTS_CLOCK = Budget.__init__.__defaults__
Budget.__init__.__defaults__ = (*_others, lambda: TICK * next(_readings))
