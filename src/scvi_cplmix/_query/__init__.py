"""New cells: those of no known type, and extending a reference with them."""
