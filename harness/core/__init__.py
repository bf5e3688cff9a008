"""Plumbing that every part uses. Importing this package loads no torch."""
