"""What a model is trained to do: the loss, the metrics, and what a target is."""

from . import binary, classification, multilabel, next_token, regression

__all__ = ["binary", "classification", "multilabel", "next_token", "regression"]
