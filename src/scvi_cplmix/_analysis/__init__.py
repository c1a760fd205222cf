"""Fitted → tables. These functions change neither the model nor, but for `annotate`, the data."""
