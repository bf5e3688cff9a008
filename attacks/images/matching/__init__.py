"""Gradient matching: change random images until the update that they give matches the observed one.

The search starts from grey images with a little noise. It replays them through the client's
training and channel, measures the distance from the result to the real message, and moves the
pixels down that distance's gradient. Many images fit a message almost equally well, so a *prior*
adds a preference for natural ones. The prior here is total variation, the size of the differences
between neighbouring pixels. The method needs only a model and a loss that can be differentiated.

The result's `mismatch` is one minus the cosine between the guess's update and the observed one,
over the tensors that were matched. Restarts are chosen by that fit, never by likeness to the truth.

**Real clients.** The default attack, `matching`, adapts to the client as follows:

- Several steps or epochs of SGD, FedProx and Per-FedAvg are replayed. Unless the labels are
  granted, examples are swapped between steps wherever that fits better. Under Per-FedAvg, the head
  does not show the labels of examples that only adapt, so each class is tried for each example.
- The steps of Adam and other adaptive optimizers are nearly signs, which have no useful derivative.
  They are replayed, but the derivative comes from one gradient at their midpoint.
- A sum of clients is replayed client by client, each with its own clipping.
- BatchNorm in train mode normalises by the guess's own batch. If the attacker has the client's
  statistics, it matches those too and takes brightness and contrast from the first layer's.
  Otherwise it assumes a photograph's contrast.
- Under top-k, the sent entries are matched, and the others are kept below the smallest of them.
- Under random-k or low rank, the guess is compared within the mask or basis that arrived.
- Under quantisation, an entry counts as matched if it would be rounded to the value that arrived.
- Under signs, each wrong sign costs its entry's share of the tensor's mean magnitude. Here and for
  adaptive optimizers, a ReLU takes a softplus's derivative, so that a unit which is off can come
  on.
- Under clipping the guess is clipped too, and under noise the prior's weight has a floor.
- Weights in float16 or bfloat16 are searched in float32.

**Many steps.** Replaying many steps is slow. One gradient can stand for them all, if it is taken at
a *surrogate point* between the starting and final weights (Zhu, Yao and Blaschko, 2023). For `T`
steps that point starts `(T - 1) / 2T` of the way along, and the search then learns it and the
gradient's scale. `details["route"]` says whether the attack took the replay or the surrogate. It
takes the surrogate in these cases:

- The client took over 32 steps.
- A replay would cost over twice as much, and 200 iterations of it about half a minute or more.
- The replay ended in NaN, as many long steps on a wrong guess can.
- Only a wide head is matched, and the client took several steps or clipped its update.

**Approximations.** `details["approximate"]` is true where even the true data would not replay to
the update. `details["approximations"]` says why: dropout or other random draws, DP-SGD, 8-bit
optimizer state, half precision, the surrogate, a stage that does not declare what it does, or one
of the Observation's caveats, such as error feedback after the first round. Dropout layers and
`MultiheadAttention` are replayed as their mean. `F.dropout`, an RNN's dropout and stochastic depth
draw afresh at each iteration, which weakens the attack.

**Where it fails.** None of these limits shows that an update is private.

- Images that share a label blend into one another, unless the head's update can be solved. At three
  images a class, few can be recognised.
- An example that a trained model predicts correctly and confidently leaves almost no gradient.
  Under Per-FedAvg, the examples that only adapt come back blurred at best.
- Signs, adaptive optimizers, and train-mode BatchNorm without its statistics hide part of an
  image's contrast. A batch through a deep network with train-mode BatchNorm is only partly
  recovered, and hardly at all under top-k.
- Large photographs through a trained ResNet are not recovered within CPU minutes. With a budget of
  a few seconds, preparation takes much of it, and a short search can end on a noisy image.
- Under coarse quantisation, the naive attack that ignores the channel can do better. Run both.
- The prior's weight was derived on small photographs through one CNN. Images of text or of noise
  may need a lower `balance`. On tiny images of handwriting, a short run of `inverting-gradients`
  can do much better.
- A loss on an output for the whole batch, such as an auxiliary loss, is left out while the search
  optimises errors in place of labels.
- The model must run on substituted weights. TorchScript, and a stored view of a weight such as
  `self.t = self.a.weight.t()`, are refused with the remedy.
"""

from . import published  # noqa: F401  Registers them.
from .tuned import GradientMatching

__all__ = ["GradientMatching"]
