"""Tests over samples."""
