"""Read examples from an update to the weights that a malicious server chose."""
