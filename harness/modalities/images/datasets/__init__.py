"""Image datasets, and readers of users' images."""
