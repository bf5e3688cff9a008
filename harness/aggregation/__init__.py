"""How the server turns a round's replies into new weights."""
