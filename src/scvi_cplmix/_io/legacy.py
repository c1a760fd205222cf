"""The features that the default recipe read in formats 1 and 2. They can only be applied."""

import torch
from torch import Tensor

from scvi_cplmix._features.projection import LARGEST_EXPRESSION, Projection


class ComponentsAndScores(Projection):
    """Principal components, followed by a cell's multinomial scores under many small clusters."""

    components: Tensor
    readout: Tensor
    score_weights: Tensor
    usual: Tensor
    """Each gene's mean share of a cell's log(1 + counts)."""

    def __init__(self, n_genes: int, n_components: int):
        super().__init__(n_genes)
        self.register_buffer("readout", torch.zeros(n_components, n_genes))
        for name in ("components", "score_weights", "usual"):  # sized by the saved weights
            self.register_buffer(name, torch.zeros(0))

    @property
    def n_features(self) -> int:
        """The number of components. The state is read from them alone."""
        return len(self.readout)

    def features(self, counts: Tensor, missing: Tensor | None = None) -> Tensor:
        """The components and the scores. `missing` genes take their usual values."""
        expression = self.expression(counts, missing)
        components = (expression @ self.components.to(counts)).cpu() - self.mean @ self.components
        damped = counts.log1p()
        per_count = damped @ self.score_weights.to(counts) / damped.sum(1, keepdim=True)
        usual = self.usual if missing is None else self.usual * ~missing
        scores = per_count.cpu() * usual.sum() - usual @ self.score_weights
        return torch.cat([components, scores], 1)

    def in_genes(self, change: Tensor) -> Tensor:
        """The change in expression that a change in the components stands for."""
        return change @ self.readout.to(change)

    def to_expression(self, features: Tensor) -> Tensor:
        """The log-normalised expression that components stand for."""
        return (self.mean + features @ self.readout).clamp_(0, LARGEST_EXPRESSION)
