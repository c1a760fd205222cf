"""The tree of types: its leaves, their names, and the way of a cell to its leaf."""
