"""How `functional_forward` runs a module, what it handles, and what it refuses.

Each call builds a structural copy of the module: new module objects around the chosen tensors.
While the copy runs, a thread-local mode replaces kernels whose higher derivatives are wrong or
missing with elementary operations. It also stops any operation that reads a replaced weight or
writes to a parameter.

An `nn.Sequential` of torch's own `Linear`, activation, `Dropout` and `Flatten` layers needs neither
precaution, and runs directly on the substitutes, which is faster. Names, shapes and types are still
checked. Nothing is cached, so a hook or any other change sends the next call through the copy.

**What is handled**

- Tied, shared, frozen and unused weights, and an RNN's flat weights: every reference gets the
  substitute.
- Closures, bound methods, partials, hooks, and aliases in attributes, lists and dicts are pointed
  at the copy. A hook still delivers its results to the list or object that it belongs to.
- State in attributes, such as counters, lists and hidden states: each call starts from the module's
  state, and its changes are dropped.
- BatchNorm, InstanceNorm, LayerNorm, both APIs of `weight_norm`, `hardsigmoid` and transposed
  convolution run in forms that are right to the third order. This holds under `vmap` too, and for
  direct calls of `torch.batch_norm`, `torch.instance_norm` and `torch.layer_norm`.
- Attention, including the fast path of `TransformerEncoder`, uses the reference kernel, whose
  memory is quadratic in the sequence's length.
- Weights under `prune` and `parametrize` are recomputed from the substitutes.
- A non-reentrant checkpoint recomputes with the weights of its own call, however late.
- `torch.compile` wrappers and `module.compile()` run uncompiled. Names keep their `_orig_mod.`
  prefix.
- `DataParallel` runs the whole batch on its first device.
- PyG layers with `cached=True` drop their cache.
- `Embedding(sparse=True)` gives dense gradients.

Two layers give torch's output with the true derivative, which differs from that of torch's own
`backward`. In train mode, `spectral_norm` is differentiated through its power iteration, and the
two gradients meet as the iteration converges. `Embedding(max_norm=...)` rescales the rows that it
looks up, differentiably, and leaves the table alone.

**What raises an error, and the remedy**

- A name is unknown or a shape is wrong. The error gives the nearest name, or both shapes.
- Only part of the module gets another dtype. Convert the value or the module, or replace every
  floating-point tensor.
- Tied names have different values, or separate tensors that need gradients. Pass one name, or one
  tensor for all.
- A replaced weight is reached through a global or a helper object. Reach it through `self`, or make
  the helper an `nn.Module`.
- A stored tensor was made from a replaced weight, as in `self.wt = self.weight.t()`. Compute it in
  `forward`.
- `forward` writes to a parameter, as `self.weight.data *= mask` and `EmbeddingBag(max_norm=...)`
  do. Compute a new tensor, or use `parametrize`.
- A `max_norm` table is read again after its lookup. Bound its rows with `parametrize`.
- A checkpoint is reentrant, and gradients are on. Pass `use_reentrant=False`.
- `spectral_norm` is in train mode inside a checkpoint. Move it out, or use eval mode.
- A `once_differentiable` function runs under `create_graph=True` or `torch.func.grad`. Give it a
  differentiable `backward`.
- `torch.native_batch_norm` runs under a `torch.func` transform, or at the third order. Call
  `F.batch_norm`.
- A TorchScript module has weights. Use the module from before it was scripted.
- You pass a method of a layer that computes its weight in a hook, as `prune` and the older
  `weight_norm` and `spectral_norm` do. Pass the layer itself.
- A lazy module has no weights yet. Call the model once.
- The model is a `DistributedDataParallel`. Use its `.module`.
- A parametrized module runs inside `parametrize.cached()`. Call it outside that block.

Torch itself raises for a kernel with no higher derivative, such as `EmbeddingBag`. Under `vmap`,
dropout needs the `randomness` argument. Checkpointing does not work under `torch.func.grad`.

**Limits**

- An attribute that is not a module, a tensor, a function or a standard container is shared with the
  copy, so a `forward` that changes such an object changes the original's. Tensors nested deeper
  than that object's own attributes are checked only for being a replaced weight itself.
- A detached copy of a weight, cached by an earlier plain call, cannot be told from a constant.
- Writes through NumPy or a C extension are not seen, nor is work in threads that `forward` starts.
- A `forward` that its class decorates with `@torch.compile` stays compiled, and has no second
  derivative.
- Under your own `torch.vmap`, `.contiguous()` may copy where a plain call would not, so a write to
  its result misses the source. The meta-learners notice this, and loop over their tasks.
- Hooks on the module's parameter tensors do not move to their substitutes.
- On a GPU, cuDNN's RNNs have no second derivative. Call them inside
  `torch.backends.cudnn.flags(enabled=False)`.

`tests/meta_tests/test_zoo.py` compares many models with their plain outputs and, for three orders,
with central differences. They include small ResNet, MobileNet, ViT, GPT-2, BERT, GAT, GATv2, GCN
and SAGE models.
"""

from .call import functional_forward

__all__ = ["functional_forward"]
