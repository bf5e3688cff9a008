"""Read examples from an update to the weights that a malicious server chose.

The method is that of Fowl et al., "Robbing the Fed" (2022). The server gives every unit of one
linear layer the same random projection of its input, so that all units measure the same number. It
sets their biases so that each switches on at its own quantile of the public examples. The next
layer treats all units alike, so an example sends the same error to every unit that it switches on.

The updates of two adjacent units then differ by just the examples that fall between their
thresholds, which is called a *bin*. If a bin holds one example, the difference of the weights'
updates divided by the difference of the biases' is that example. Of `n` examples in `m` bins, a
share of about `(1 - 1/m)^(n - 1)` is alone. A sum of clients counts as one batch, and clients whose
data differ from the public data collide more often.

If the layer takes the features of a convolutional network, the bins hold features. The server then
sends random filters, which keep more of an image than trained ones. Each image is found by descent
on its own features, which is the only slow part, and the one that a time budget shortens.

Several local steps move the thresholds and the next layer. To limit that, `harness.craft` scales
down the layer before the bins and the second layer after them, where the model has those.

**Models.** The model must call two trained `nn.Linear` layers, the first with a bias, with only a
ReLU or a leaky ReLU between them. The earliest such pair is used. Dropout or a norm between them, a
skip connection around them, half precision and graphs are refused. For a table, the first layer
must take the row itself, or the attack falls back to gradient matching.

**Where it fails.** A failure is no evidence of privacy, since a server could choose other weights.

- The weights suit the client's training, but not its defences or compressor. For several local
  steps the update must be tiny, so that very little noise, or a cast to float16, erases it.
- With pixels and only one hidden layer, nothing can be scaled down, and many steps at a high
  learning rate blur most bins.
- One step of Adam is read exactly, but several leave little more than the signs of some examples.
- The weights are easy to detect, since all rows of the layer are equal up to their sign.
"""
