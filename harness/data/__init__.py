"""What a dataset and a partition are, and file readers that any kind of data can use."""
