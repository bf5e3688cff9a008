"""Observations that no federation here captured: of single clients, checkpoints or files."""
