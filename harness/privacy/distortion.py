"""What a rule, a defence or a compressor does to a message, as it declares itself."""

import math
from dataclasses import dataclass
from typing import Any, Self

from ..core.registry import Component
from .events import PrivacyEvent


@dataclass(frozen=True)
class Distortion:
    """How a message differs from the plain one. With no field set, it is exact.

    A defence, a compressor or a client algorithm returns one from its `distortion` method, and
    attacks choose their method by it. One that declares nothing counts as unknown, and a subclass
    does not inherit its parent's declaration.

    Attributes:
        scaled: It was multiplied by a positive factor that depends on the data, as clipping does.
        masked: Some entries were left out, and arrive as zero. The others are as they were.
        keeps_largest: In each tensor, those that were left out are the smallest, as in top-k.
        projected: It was projected onto a subspace, such as one of low rank.
        rounded: Entries were moved to nearby values that take fewer bits.
        noise: The standard deviation of the noise on each entry.
        mixed: Each step trained on random convex combinations of its examples and of their
            targets, as in mixup.
        sampled: The model draws private noise in each step, as a variational bottleneck does.
        unknown: Anything else may have happened.
    """

    scaled: bool = False
    masked: bool = False
    rounded: bool = False
    noise: float = 0.0
    unknown: bool = False
    keeps_largest: bool = False
    projected: bool = False
    mixed: bool = False
    sampled: bool = False

    @property
    def exact(self) -> bool:
        return self == Distortion()

    def then(self, later: Self) -> "Distortion":
        """The distortion of this stage followed by a `later` one."""
        masks = [one for one in (self, later) if one.masked]
        return Distortion(
            scaled=self.scaled or later.scaled,
            masked=bool(masks),
            keeps_largest=bool(masks) and all(one.keeps_largest for one in masks),
            projected=self.projected or later.projected,
            rounded=self.rounded or later.rounded,
            mixed=self.mixed or later.mixed,
            sampled=self.sampled or later.sampled,
            noise=math.hypot(self.noise, later.noise),
            unknown=self.unknown or later.unknown,
        )


class Stage(Component):
    """A step on the way from a client's examples to its message.

    What a class declares is not inherited, since a subclass may do something else.
    """

    def distortion(self) -> Distortion:
        """What this does to the message. Attacks choose their method by it."""
        return Distortion(unknown=True)

    def privacy_event(self) -> PrivacyEvent | None:
        """The mechanism that this is, for the accountant. None claims nothing."""
        return None

    def extends_a_mechanism(self) -> bool:
        """Whether its author may be counting on a parent's `privacy_event`, which it lacks."""
        own, *inherited = (vars(cls).get("privacy_event") for cls in type(self).__mro__)
        return own is Stage.privacy_event and any(f not in (None, own) for f in inherited)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for declaration in ("distortion", "privacy_event"):
            if declaration not in vars(cls):
                setattr(cls, declaration, vars(Stage)[declaration])
