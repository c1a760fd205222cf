"""Cells → Partition: which cells form a type. No network is involved."""
