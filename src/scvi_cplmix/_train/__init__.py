"""Gradient steps, and nothing else."""
