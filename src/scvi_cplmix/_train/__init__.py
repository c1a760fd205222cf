"""Cells and a Partition → a trained Mixture and its Catalogue, under Lightning."""
