"""Graph datasets, and readers of users' graphs."""
