"""Attacks on texts, and their scores."""
