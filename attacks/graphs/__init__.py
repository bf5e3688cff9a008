"""Attacks on graphs: rebuild a client's nodes, edges and labels from one update.

The task is node classification on a graph without edge features. The attacker is not told the
number of nodes or the dropout masks. Features are called *words* here, since the attack works best
on sparse ones such as the words of a document. The default attack, `graph-recovery`, has seven
steps:

1. **Get one gradient.** Known weight decay is subtracted. The level of noise, any mask and any
   unknown scale follow from what the channel's stages declare, and from the rounding of the
   weights. A stage that declares nothing is left out of the fit, but not out of the final check.
2. **Find the span of the features.** The first layer's gradient is `D^T X`, where `X` holds the
   nodes' features and `D` their errors. So its non-zero columns are the words in use, its rank is
   the number of distinct nodes, and its rows span the features. SGD steps and attention dropout
   keep that form.
3. **Find the features** within that span, by one of the routes below.
4. **Find each node's neighbours.** In the same way, the second layer's gradient spans the nodes'
   hidden vectors. A node's hidden vector depends only on itself and its neighbours, so each
   possible set of neighbours is tested against that span, the smallest first. Every settled node
   leaves fewer unknowns for the rest. Under attention dropout, a beam search also finds which
   neighbours each head kept. This step needs a second weight matrix with more rows and columns than
   there are nodes, and a first layer other than `GCNConv`, which must concatenate its heads if it
   drops attention.
5. **Fit the remaining edges and the labels.** A copy of the model works on a dense adjacency matrix
   with entries between 0 and 1. Adam fits those entries, soft labels and any unknown dropout masks
   to the gradient, while ReLU is first smoothed and then sharpened. Up to ten full-batch steps of
   SGD are replayed.
6. **Round.** Given the edges, the gradient is linear in the labels, so least squares settles the
   doubtful ones. Under dropout, many masks explain the update, each with other labels. Expectation
   propagation then averages over the masks, and the fit starts again from its answer.
7. **Settle what the span leaves open.** The rest of the update decides the size of each row
   (counts, unit sum, unit length, unit maximum or a fitted size), whether one node holds all the
   words of another, and whether there are duplicate nodes or nodes with no word.

Step 3 takes the first of these routes that applies:

- For sparse, non-negative features whose rank stands clear of the noise, linear programs find the
  non-negative basis of greatest volume. An integer program undoes mixes of near duplicates.
- For features of 0 and 1 under noise, or with more nodes than units, a word that only one node uses
  shows that node's error. The other columns are decoded as sums of such errors.
- Under top-k, the entries that were sent are exact, so a few of them prove which nodes use a word.
- For any other features, a mix of the span is fitted along with the edges.

**Models.** The message passing must be `GATConv`, `GATv2Conv`, `GCNConv` or `SAGEConv` (mean or
sum), in float32 or float64, in a module that is called as `forward(data)` or `forward(x,
edge_index)`. For another layer, edge weights, a `forward` that reads `edge_index` itself, or an
adaptive optimizer, the attack warns and returns the features alone, each row scaled to a maximum of
1.

**Where it fails.** Even then, the words in use, the class counts and membership often leak.

- With more nodes than the first layer has units, common words are assigned only roughly, and nodes
  with no word of their own are missed.
- Random-k, top-k on weighted features, and top-k that drops whole words lose the nodes.
- Under Adam the nodes are a rough guess, since the update is not a sum of gradients.
- Under attention dropout nothing is verified, even an exact graph. Nodes with no word are missed,
  and duplicates may be. The search for masks grows steeply with the nodes and their degrees, and
  where it settles under half of the nodes, the edges are approximate.
- Under dropout on the features, only the words that survived are in the update.
- Nodes far from every labelled node, and the edges among them, leave no trace.
- On a trained model where step 4 does not apply, the edges often end in a local minimum.
- With mini-batches or over ten steps, one gradient stands for the steps, so edges are approximate.
- A directed graph is returned only if it is verified. Otherwise the result is an undirected guess,
  which can be far off.
- For continuous features, the span and membership are exact, but the rows and edges are rough. For
  weighted rows that sum to hundreds, only each row's direction is found.
- A step near the rounding of the weights, as at a learning rate of 1e-5, hides nodes as noise does.
- Under `GCNConv`, linked nodes with the same other neighbours come back as one node.

Drencheva, Petrov, Baader, Dimitrov and Vechev, "GRAIN: Exact Graph Reconstruction from Gradients",
2025, also start from the low rank of the gradient. They filter candidate nodes and subgraphs by
span checks, with each node's degree among its features. This attack needs neither.
"""
