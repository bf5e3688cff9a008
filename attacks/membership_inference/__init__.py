"""Tell from one update which candidates a client trained on."""
