"""All that an attack gets, and how a federation captures it.

A federation saves each captured message as one `Observation` in the run's `observations/` folder.
The private examples go into `truth/` under the same name. A name such as `round-0001-client-0003`
or `round-0001-sum` is a real message. One that goes on with `-probe-0008` or `-probe-all` is a side
message of that size, and one that ends in `-crafted` answers crafted weights. A client that fails
in a captured round has no files for it.

**Sums.** The `update` of a sum is the clients' mean, weighted by their numbers of examples. Its
truth and any granted labels hold one client after another, and for a graph their subgraphs side by
side. Only what is saved changes: the aggregator still gets each message.

- Each client applies its own defences or DP-SGD. A defence that the server decodes is decoded once,
  on the sum, and is refused unless that decoding is linear.
- Compressed messages are summed once they are decompressed, and a caveat says so.
- A client algorithm's extras are summed too, and the attacker gets no client's state.
- Under central privacy, the sum is taken before the server clips and adds noise.
- A sum needs at least two clients, and cannot be granted statistics. If failures leave fewer,
  nothing is saved and the run warns. If a strategy sends its clients different weights, the run
  stops.

**Side messages,** or probes, start from the same broadcast as the real message, and go through the
same algorithm, rule, defences and compressor, with random numbers of their own. They are made in
the server's process on every engine. The weights, the clients' state, `rounds.jsonl` and epsilon
are bit for bit what they would be without them, so no epsilon covers them.

- A probe draws its examples from all of the client's training examples, whatever `max_examples`
  says. A probe of "all" is left out where it would only repeat the real message.
- On one graph, a size counts nodes, which are found breadth first around a labelled node.
- A client with too few examples makes no probe of that size. A size that no captured client can
  make is refused, as is a size of 1 for a model that cannot train on one example.
- A probe has no error-feedback residual and a new optimizer, since old gradients would hide its
  own. It does use the client's local weights and its algorithm's state.
- Under DP-SGD, the clip and the noise multiplier are the run's. A probe that fits one batch takes
  every example in every step, and divides by its own size.
- The run warns of probes that it leaves out or that fail, and of any that are too small for a
  defence such as mixup to act on. `provenance.json` keeps notes under `capture_notes`.

**Crafted weights** give every saved message a counterpart from the same examples, probes and sums
included. The server fits them to the test set's inputs and to the message's size, and sends them
through any `downlink`. The answers are side messages, so training goes on from the honest weights.
A strategy that keeps one of the crafted layers on the clients is refused.
"""

from .observation import Observation

__all__ = ["Observation"]
