"""How figures and each kind of data are shown, in the terminal and on a page."""
