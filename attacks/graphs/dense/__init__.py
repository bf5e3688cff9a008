"""The client's model on a dense adjacency, differentiable by the edges."""
