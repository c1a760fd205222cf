"""The Catalogue of types, and Fitted: the one value that holds all that a model knows."""
