"""Rebuild and score the rows of a table."""
