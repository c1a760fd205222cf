"""Saved models: their folders, their format, and the way from older formats."""
