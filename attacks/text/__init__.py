"""Attacks on text: read a client's sentences out of one update of a language model.

A linear layer's gradient is `inputs^T errors`. While the client has fewer tokens than the layer is
wide, the gradient spans the layer's inputs and nothing else. So the attacker can test whether the
layer took a given vector, by checking whether it lies in that span (DAGER, Petrov et al., 2024).

1. **Find the tokens.** The first layers take a function of one token and its position, so the span
   test gives the set of tokens. With too many tokens or too much noise for that, a sparse
   regression looks for the few tokens that explain the gradient. Trained embeddings show the set
   directly, because a token's row moves only if it occurs.
2. **Put them in order.** In a causal model, later layers take a function of the text so far. Texts
   are grown from the left: each known prefix is tried with each token, and kept if it passes the
   test.
3. **Find the labels, and check.** With the texts known, least squares gives their errors and so
   their labels. A replay then shows whether they reproduce the update.

The attacker knows the number of texts, but not their lengths, and uses no public text. It runs the
model to find out what each layer takes, so any model will do that looks its tokens up in an
`nn.Embedding`. It is tested on GPT-2, Llama and DistilBERT, whole and with LoRA. A causal language
model needs no `loss_fn`. One that you pass gets the logits as a tensor and, for next-token
prediction, targets that are already shifted.

**What comes back** depends on the message:

- A causal model's gradient, or a few small steps of SGD, gives the texts and their labels if there
  are fewer tokens than the model is wide. With LoRA there must be fewer than its rank.
- LoRA with more tokens gives the set of tokens, once its factor B is no longer zero.
- An encoder such as DistilBERT gives the set of tokens, though a single text comes back in order.
- Trained embeddings that are not tied to the head give the set of tokens, however many there are.
- Adam, dropout, noise, top-k, or more tokens than the width leave the set or a part of it, with few
  false tokens.

**Where it fails.** A poor result is a limit of this attack, and no sign that the text is private.

- It reads nothing from LoRA with more tokens than its rank while the factor A does not move. That
  is so for a single gradient in the first round, and always when A is frozen.
- It reads nothing from DoRA, or if neither the embeddings nor the first block's query, key or value
  is trained.
- A text that occurs twice comes back once, and one that is the start of another does not come back.
  Nor does a text that the model already fits to within rounding.
- Several steps are compared as one gradient, and a bfloat16 base is run in float32. Even exact
  texts are then not verified.
- For next-token prediction, an unordered set gets the model's end token added as a guess.
- It runs on the CPU, in a float32 copy of the model, and looks at the first 2,048 positions. A time
  budget is checked between steps, and the first search for tokens always runs.
"""
