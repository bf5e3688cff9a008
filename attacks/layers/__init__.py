"""The closed form, which reads examples out of one dense layer's update by linear algebra.

The gradient of a dense layer's weight and bias is `errors^T [features, 1]`, with a row of errors
and of features for each example. For one example, any row of the weight's gradient divided by its
entry of the bias's gradient is exactly what the layer took (Phong et al., 2018). If the layer is
the model's first, that is the example itself. This needs no labels, and works under any loss.

**Separating a batch.** The gradient's rank is the number of examples, so a factorisation gives the
features up to an unknown square matrix that mixes them. A ReLU on either side of the layer shows
which matrix is right. One after the layer makes an example's errors zero at every unit that the
example leaves off (Dimitrov et al., "SPEAR", 2024). One before it makes the features zero or
positive. The search looks for the matrix that brings out those zeros, for all examples at once, by
reweighted least squares, and takes the two sides in turn. If the first dense layer does not
separate, later ones are tried. Their errors are passed back through the ReLUs between, and the
first layer's features follow by least squares.

Repeated labels do no harm, and each example takes the label whose errors are most like its own.
Several steps of SGD, momentum, weight decay, clipping and a sum of clients keep the rank. So does
noise, as long as the examples' directions stand out from it.

**From features to images.** If convolutions come before the layer, Adam finds for each row of
features the image that gives it, with a total variation prior that prefers smooth images. The
quality does not fall with the size of the batch, but depends on the number of features: many give
near copies, and few give blurs. Over one epoch of steps, the zeros also show which step used each
image. The steps are replayed on the images found so far, so that later ones are rebuilt under the
weights that they met. Dropout just before the layer is not undone.

**Knowing that it worked.** The attacker *certifies* a row of features if it is possible data or
stands clear of the noise, and also passes one of these checks:

- Its pixels fall on the 256 levels of a byte. For a table with three or more categorical columns,
  its categories are one-hot.
- Its features are not negative, and no other mixture of the batch has the same zeros.
- The same holds for the zeros of every example's errors, and no error passes through a ReLU that
  its example leaves off.
- The layer takes the examples themselves, and a replay of them all gives the observed update.

A mask on that layer, a defence of the batch or an undeclared stage can leave a perfect separation
of the wrong rows, so under those only the replay counts. Features that changed between epochs are
used but never certified. Nor is a row of a rounded message whose entries all have one size, as
signs do.

**Where it fails.** The closed form does not work in these cases:

- The model has no dense layer before the head, or has fewer features there than 5% of the pixel
  values. Gradient matching makes more of such a model.
- The layer has no bias, so nothing gives the scale.
- An adaptive optimizer such as Adam, top-k, signs or strong noise has destroyed the low rank.
- A batch meets no ReLU on either side of the layer, so neither factor has zeros.
- Examples switch on the same units, at a layer that takes them as they are.
- The batch is large. Each example needs several units or features, and over 128 are refused.
- A trained model is already certain of an image, whose errors then sink below rounding. Another
  image is repeated in its place.
"""
