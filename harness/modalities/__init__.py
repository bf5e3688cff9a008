"""Kinds of data. Each has its inputs, examples, datasets and models in a folder of its own."""
