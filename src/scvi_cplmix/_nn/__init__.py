"""The Mixture: arms, coupling and augmenter, in plain torch.

Tensors that belong to the arms have shape ``(n_arms, n_cells, ...)``.
"""
