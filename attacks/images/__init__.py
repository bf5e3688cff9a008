"""Attacks on images, and the ideas that all the attacks share.

Backpropagation gives each example an *error* at each layer, which is the gradient of its loss by
that layer's outputs. What the layer took as input is the example's *features*. The gradient of a
dense layer's weight is the sum, over the batch, of each example's error times its features. So a
gradient is built from the private examples in a simple way, and every attack exploits that.

The *head* is the model's last layer, whose outputs are the logits. The *channel* is the client's
defences and compressor. To *replay* a guess is to send it through the client's own training and
channel, which gives the message that the client would have sent had it held the guess. The attacker
judges a guess only by how well its replay fits the real message, and never sees the truth.

The default attack on images, and on the rows of a table, goes as follows:

1. If the closed form applies, its search gets up to half of the time. Its result is returned if it
   separated the batch at a layer that takes the examples themselves, or if it rebuilt more than 8
   images from their features.
2. If it is sure of only some examples of one gradient or step, their part is subtracted from the
   update, and the rest is attacked as a smaller batch. `details["rest"]` names the attack on those.
3. Otherwise gradient matching gets the time that is left, and `details["closed_form"]` says why.
   For up to 8 images from one exact gradient or step, it starts from the closed form's images.
4. Of the two results, the one whose update is nearer to the observed one, by cosine, is returned.

Weights that a malicious server crafted are recognised, and read by the attack `crafted` instead.
"""
