"""How a cell's values scatter around their means. Each gene has one dispersion."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.distributions import Gamma

TINY = 1e-8


class Likelihood(ABC):
    """`shape` is the inverse of the dispersion: the larger, the less the values scatter."""

    @abstractmethod
    def log_prob(self, values: Tensor, means: Tensor, shape: Tensor) -> Tensor:
        """Of each cell: the sum over the last axis."""

    @staticmethod
    def slope(values: Tensor, means: Tensor, shape: Tensor) -> Tensor:
        """The derivative of the quasi-likelihood by the log of each mean. It uses up `means`.

        For counts it is that of :meth:`log_prob`, in closed form. For other values it too averages
        0 at the true means, and is far quicker than their own.
        """
        return (values - means).div_(means.div_(shape).add_(1))


class NegativeBinomial(Likelihood):
    """For counts. The variance is mean + mean² / shape."""

    def log_prob(self, values: Tensor, means: Tensor, shape: Tensor) -> Tensor:
        """The slow gamma functions are taken only where a count is not zero."""
        terms = -shape * (means / shape).log1p()
        values, means, shape = torch.broadcast_tensors(values, means, shape)
        found = values.nonzero(as_tuple=True)
        counts, mean, own = values[found], means[found] + TINY, shape[found]
        ways = (counts + own).lgamma() - own.lgamma() - (counts + 1).lgamma()
        return terms.index_put(found, ways - counts * (own / mean).log1p(), accumulate=True).sum(-1)


class HurdleGamma(Likelihood):
    """For values such as TPM, which lie on no lattice, in units of the smallest that is detected.

    A gene is missed as often as a negative binomial count is zero. Otherwise its value has a gamma
    distribution, whose mean makes up for the zeros.
    """

    def log_prob(self, values: Tensor, means: Tensor, shape: Tensor) -> Tensor:
        """A probability where the value is zero, and a density elsewhere."""
        values, means, shape = torch.broadcast_tensors(values, means, shape)
        log_missed = -shape * (means / shape).log1p()
        found = values.nonzero(as_tuple=True)
        detected = -log_missed[found].clamp_max(-TINY).expm1()
        mean = (means[found] + TINY) / detected
        concentration = 1 / (1 / shape[found] + 1 / mean)
        positive = Gamma(concentration, concentration / mean, validate_args=False)
        return log_missed.index_put(found, detected.log() + positive.log_prob(values[found])).sum(
            -1
        )
