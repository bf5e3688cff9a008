"""Membership: tell from one update which candidates a client trained on.

A member's gradient is part of the update, so the two should point the same way. But all gradients
share a few strong directions, and a plain cosine mostly measures those. The test therefore weighs
the common directions down, which is called *whitening*:

1. It undoes any defence that is public and invertible, and fits and removes weight decay. Images
   and rows go through any `defend_batch` that draws no random numbers, one at a time.
2. It finds every dense or convolutional layer by running the model. There, a candidate's gradient
   is the product of its errors `d` and its inputs `a`, summed over the positions of a convolution.
3. With the layer's update `U`, the candidate scores `d^T C^-1 U A^-1 a`, divided by its own
   whitened norm. `A` holds the second moments of the layer's inputs on the public examples, and `C
   = U A^-1 U^T` those of the errors in the update.
4. The layers' scores are added, each weighted by the square root of its size.

BatchNorm uses the statistics of the public examples. Candidates go through in batches, and `A` is
never formed for a layer that is wider than the public examples are many, so memory stays bounded.

**Nodes** are scored mainly at the first layer, as by `node_membership`, but whitened by public
nodes. Two nodes are taken for neighbours if that layer holds similar errors for them.

**Texts** have a gradient that is a sum over their tokens, so the same score serves whole language
models and LoRA. `C` then comes from about 4,096 public tokens, since the update of a LoRA factor
has too low a rank to give it. Layers are read until their inputs and units add up to 32,768. The
time grows with the candidates' tokens, and no budget limits it.

**In a run,** a federation stores a trial with each captured message. It has up to 500 members, up
to 1,000 non-members, and up to 3,000 public examples from the test set. Non-members are other
clients' training examples, and then the sender's own that the message did not use. Large images get
fewer of all three, and texts get about 8,192 tokens of candidates, but room for at least 48 texts.
The candidates are in `questions/`, and only `truth/` says which are members.

Each member comes with equally many non-members of its label, so labels alone give an AUC of exactly
0.5. Real-valued targets are matched in narrow bins, as are the lengths of texts for next-token
prediction. A member with no such non-member is left out, and so is a repeated example. With
augmentation, the attacker holds a member as it was augmented, which is the worst case. In a graph,
the members are the nodes whose labels were trained on and their neighbours, apart from test nodes.
Each edge among them is set beside a pair that is no edge, but has the same classes and equally
similar features. There is no trial for fewer than 8 usable members, for crafted weights, for a
client that flips its labels, or for the victims of `metamonkey invert`.

**Where it fails.** The test can miss a leak in these cases:

- It does not read embeddings, `nn.MultiheadAttention`, recurrent layers or computed weights, as
  under `weight_norm`. If those are over half of the update, the message cannot count as resistant.
- It takes gradients at the round's starting weights. A client whose steps move far from those, as
  in the first round of a model with BatchNorm, may leak more than it finds.
- It replays none of the client's steps. Under a defence of each batch, or one that changes each
  gradient other than by noise, it can show a leak but not resistance.
- An example that the model already fits has almost no gradient, and is hard to find.

If clients differ by more than their labels, part of the test's advantage comes from recognising the
client's distribution. An epsilon for one example does not bound that part.
"""
