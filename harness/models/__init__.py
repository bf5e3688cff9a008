"""What a model is, the user's own, and what every kind of data needs of one."""
