"""Attacks on the rows of a table.

The default attack first tries the closed form, which reads rows exactly from a first linear layer
that has a bias. For a batch, that layer needs a ReLU after it and more units than there are rows.
More rows than features need a second hidden layer. The rows that it does not separate go to
`table-matching`, which is gradient matching after TabLeak (Vero et al., 2023), in three stages:

1. Each restart runs Adam on the rows, with each category relaxed to a distribution over its values.
   It also optimises the errors at the model's outputs, so any loss will do. One gradient, taken
   between the starting and final weights, stands for all the client's steps. A ReLU's on-or-off
   step gets a sigmoid's derivative, so that the search can see which units a row should switch on.
2. The restarts' rows are paired, and their median is taken. Categories are rounded, and the targets
   are read from the errors.
3. The numbers are refined through a replay of the client's real steps and channel.

A client algorithm, or a defence of the batch or the gradient, is replayed where it can be
differentiated. The restarts leave out one that reads the targets, and `details["ignored"]` says so.

The result's `inputs` have the shape `(count, features)`, as the model takes them, and are unbounded
unless the `TableInput` has `bounds`. Its `labels` are class numbers, rows of 0 and 1, or a
regression's targets in their own units. A table's encoding is public, and the attack uses it to
keep categories one-hot. A category that no test row has comes back as `(other)`, and counts as
right.

The search knows nothing of how columns go together, and does not round whole numbers. Clipping
hides the size of the errors, so a regression's rows may come back with wrong targets.
"""
