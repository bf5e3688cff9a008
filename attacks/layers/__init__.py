"""What the update of one linear layer gives away, whatever the kind of data."""
