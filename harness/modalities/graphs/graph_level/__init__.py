"""Tasks on whole graphs: each example is a graph with one target."""
