"""Mechanisms of differential privacy, what each spends, and the accountant that adds it up."""
