"""What an attacker who knows the defences' code makes of them.

Before any attack, `invert` runs each defence on made-up updates, with random numbers of its own. It
undoes what is public and invertible, and builds a *stand-in* for the rest: a differentiable
imitation, through which a search can send its guess. A defence that declares a `Distortion` is
believed only if these trials bear it out, so declared noise with a fixed seed is simply subtracted.
A compressor is treated like a defence, unless it has a stand-in and keeps the update's direction.

**What is undone.** The channel is taken apart from its last stage to its first. An inverse counts
only if it gives a made-up update back, and if the real code turns its answer into the message
again.

- Each output may follow one input up or down, as under scales, sign flips, permutations, additive
  masks or `tanh`. A few runs show which input moves which output, and bisection then solves all
  entries at once. The code may be in any library.
- Differentiable torch code, such as a rotation or a Fourier transform, is solved by Gauss-Newton
  steps, even under `detach` or `no_grad`.
- An affine map in any library, which mixes up to 4,096 entries at a time, has its matrices read off
  by trial and inverted.
- Noise in a few fixed directions, or on a fixed set of entries, is projected away. If a made-up
  client's update has no part in those directions, the message is exact again.
- A defence with `decode_update` is undone by that method.

Where compression or noise follows the map, the message is decoded as far as it can be, and a guess
is sent through the same map and compressor. A sum of clients is undone only under an affine map.

**What is imitated.**

- Added noise is measured, and a guess is compared without it.
- A random or data-dependent positive scale is fitted, for the message or for each tensor.
- A mask, as in pruning or dropout, is read off the zeros of the message.
- Another deterministic change that keeps the update's direction or signs, such as rounding, is
  applied to the guess, by the author's `stand_in` or else by the code itself. Where autograd
  disagrees with a finite difference, the code gives the value and the identity gives the
  derivative, which is called going *straight through*.
- Another random change that keeps the direction is taken for noise.

A `defend_gradient` that reads only the gradient is treated like `apply` if the message is one
gradient or one step of SGD. Over several steps it is replayed, and undone only to read the labels.
If it is random, it is applied once, after the steps. Any other stage on the batch or the gradient
is replayed, straight through if it has no derivative.

**What is not modelled.** These cases get a caveat, and rule out the verdict "resisted":

- The output depends on private draws in another way, as with secret signs or a secret permutation.
- The noise has a pattern, which a stronger attack could filter out. It repeats between messages or
  tensors, takes few values, spares a random set of entries, is far weaker on most entries than on a
  few, or is correlated between entries. Independent Gaussian, Laplace and uniform noise have none.
- A random mask or scale is hidden by later noise or rounding, or by a sum of clients.
- The map is far from the identity, and no inverse was found. It may have none, like `abs`. Or it
  may be NumPy code that mixes over 4,096 entries at a time, or mixes them and is not affine.
- A stage within the steps draws random numbers, and neither declares what it does nor only adds
  noise.
- The code raises an error for the attacker.

**Limits.**

- The trials run a defence some tens of times, or some thousands to read off a large matrix. They
  count towards a time budget but are not cut short, and take memory for about 50 updates.
- A defence that behaves otherwise on real updates than on made-up ones can be misjudged.
- Trials cannot tell that a generator which the defence keeps between calls has a public seed, that
  its seed is one of a few thousand, or that it leaves its noise out of one message in a hundred.
- A training rule that declares noise, as DP-SGD does, is taken at its word.
- Noise is taken to be equally strong on all the entries of a tensor, unless it is projected away.
- Under a scale for each tensor, the head's update is not solved.
"""

from .derivation import derivation, undone, undone_over_steps, unmodelled
from .imitation import channel_stand_in, norm

__all__ = ["channel_stand_in", "derivation", "norm", "undone", "undone_over_steps", "unmodelled"]
