"""The coupled mixture VAE: its objective, and what it infers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gumbel_softmax

from scvi_cplmix._config import Recipe
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._nn.arms import Arms, Reading, state_divergence, type_divergence
from scvi_cplmix._nn.augmenter import Augmenter
from scvi_cplmix._nn.coupling import COUPLINGS, arm_pairs

CELLS_PER_CHUNK = 2048
LOGITS_PER_CHUNK = 2**18
"""Of one arm. With many types, larger chunks would not fit in the cache."""
LOG_FLOOR = -70
"""Smaller probabilities come near the end of normal floats, where a CPU is slow."""
N_VOTES = 16


class Objective(NamedTuple):
    """The loss of one minibatch, per cell."""

    loss: Tensor
    terms: dict[str, Tensor]
    """Its parts before weighting, and the share of cells on which the arms agree."""
    log_types: Tensor
    """log q(c|x) of what each arm reconstructs, stacked on that of its copy."""


class Observed(NamedTuple):
    """Counts that the arms reconstruct in place of features."""

    n_cells: int
    """Those of a minibatch's first cells stand for all."""
    log_likelihood: Callable[[Tensor], Tensor]
    """From what each arm decodes for them to log p(x|c,s), arms by cells."""


class Mixture(nn.Module):
    """Arms that each see a copy of a cell, and pay for disagreeing on its type."""

    fixed_noise: Tensor

    def __init__(self, arms: Arms, augmenter: Augmenter, recipe: Recipe):
        super().__init__()
        self.arms, self.augmenter, self.recipe = arms, augmenter, recipe
        self.prior_logits = nn.Parameter(torch.zeros(arms.n_types), requires_grad=recipe.guided)
        # All cells share these draws, so a cell's result never depends on its company.
        n_copies = max(arms.n_arms, 2)
        noise = torch.randn(-(-N_VOTES // n_copies), n_copies, 1, augmenter.n_noise)
        self.register_buffer("fixed_noise", noise)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.prior_logits.device

    @property
    def log_prior(self) -> Tensor:
        """The logarithm of p(c)."""
        return self.prior_logits.log_softmax(0)

    @property
    def elbo_weight(self) -> int:
        """The weight of the arms' mean bound: each arm's counts once for every other arm."""
        return self.arms.n_arms * max(self.arms.n_arms - 1, 1)

    @torch.no_grad()
    def initialise(
        self, cells: Cells, labels: Tensor, targets: Tensor, shallow: Tensor | None = None
    ) -> None:
        """Start the states from the agreed `labels`, and each arm's types from its `targets`.

        These hold for the `shallow` copies of the cells too.
        """
        views = [cells.type_features] if shallow is None else [cells.type_features, shallow]
        self.arms.initialise_types(torch.cat(views), targets.repeat(1, len(views)))
        self.arms.initialise_states(cells, labels)
        self.prior_logits.copy_(labels.bincount(minlength=self.arms.n_types).clamp_min(1).log())

    def forward(
        self,
        cells: Cells,
        copies: Tensor,
        counts: Observed | None = None,
        unseen: Tensor | None = None,
    ) -> Objective:
        """The negative of the paper's Eq. 45, with the recipe's prior and coupling.

        `unseen` is arms by cells: a mask of those from which an arm's q(c|x) must learn nothing.
        """
        recipe = self.recipe
        target = copies if recipe.reconstruct_copies else cells.state_features

        def read(features: Tensor) -> Reading:
            log_types, summary = self.arms.read(features, target)
            if unseen is not None:
                log_types = log_types.detach().where(unseen[..., None], log_types)
            return Reading(log_types, summary)

        log_types, summary = on_copies = read(copies)
        if not recipe.reconstruct_copies:
            log_types, summary = read(cells.type_features)
        per_cell = self._bound(Reading(log_types, summary), target, counts)
        terms = {name: term.mean() for name, term in per_cell.items()}
        loss = self.elbo_weight * terms["elbo"]
        if self.arms.n_arms > 1:
            first, second = arm_pairs(on_copies.log_types)
            distance = COUPLINGS[recipe.coupling](first, second)
            terms["coupling"] = distance.mean()
            terms["agreement"] = (first.argmax(-1) == second.argmax(-1)).float().mean()
            loss = loss + recipe.coupling_weight * len(distance) * terms["coupling"]
        return Objective(loss, terms, torch.stack([log_types, on_copies.log_types]))

    def _bound(
        self, reading: Reading, target: Tensor, counts: Observed | None
    ) -> dict[str, Tensor]:
        """The terms of each cell's negative evidence bound, as the arms' mean."""
        n_cells = None if counts is None else counts.n_cells
        log_types, summary = (part[..., :n_cells, :] for part in reading)
        temperature = self.recipe.temperature
        c = gumbel_softmax(log_types, temperature or 1.0, hard=temperature is None)
        posterior = self.arms.state(summary, c)
        decoded = self.arms.decode(c, posterior.rsample())
        if counts is None:
            log_likelihood = decoded.log_prob(target).sum(-1)
        else:
            log_likelihood = counts.log_likelihood(decoded.mean)
        terms = {
            "reconstruction_loss": -log_likelihood.mean(0),
            "kl_state": state_divergence(posterior).sum(-1).mean(0),
            "kl_type": type_divergence(log_types, self.log_prior).mean(0),
        }
        return terms | {"elbo": torch.stack(list(terms.values())).sum(0)}

    def bound(self, cells: Cells, counts: Observed | None = None) -> dict[str, Tensor]:
        """The terms of each cell's negative evidence bound, with no augmentation."""
        reading = self.arms.read(cells.type_features, cells.state_features)
        return self._bound(reading, cells.state_features, counts)

    def loss_terms(self, cells: Cells, name: str) -> Tensor:
        """One term of the :meth:`bound` of the features, for any number of cells."""
        return self.in_chunks(lambda part: self.bound(part)[name], cells)

    def type_probabilities(self, cells: Cells) -> Tensor:
        """q(c|x) averaged over the arms, ``(n_cells, n_types)``."""
        at_once = min(LOGITS_PER_CHUNK // self.arms.n_types + 1, CELLS_PER_CHUNK)
        return self.in_chunks(
            lambda part: self._probabilities(part.type_features, part).mean(0),
            cells,
            at_once=at_once,
        )

    def types(self, cells: Cells) -> Tensor:
        """The most probable type of each cell."""
        return self.in_chunks(lambda part: self.type_probabilities(part).argmax(-1), cells)

    def log_types_by(self, arms: Tensor, cells: Cells) -> Tensor:
        """Each cell's log q(c|x) by one arm, such as one that did not train on it."""

        def read(part: Cells, arms: Tensor) -> Tensor:
            return self.arms.read(part.type_features, part.state_features).log_types[
                arms, torch.arange(len(arms))
            ]

        return self.in_chunks(read, cells, arms)

    def centres(self) -> Tensor:
        """What each type decodes to at the centre of its states."""
        return self.decode(
            torch.arange(self.arms.n_types), torch.zeros(self.arms.n_types, self.arms.n_states)
        )

    def residuals(self, cells: Cells) -> tuple[Tensor, Tensor]:
        """:meth:`type_probabilities`, and the state features less the type's centre."""
        probabilities = self.type_probabilities(cells)
        return probabilities, cells.state_features - probabilities @ self.centres()

    def states(self, cells: Cells, types: Tensor) -> Tensor:
        """The first arm's q(s|c,x): ``(n_cells, n_states, 2)``, with mean and scale last.

        The arms' states are not aligned, so they cannot be averaged.
        """

        def moments(part: Cells, types: Tensor) -> Tensor:
            posterior = self.arms.first_state(part, types)
            return torch.stack([posterior.loc, posterior.scale], -1)

        return self.in_chunks(moments, cells, types)

    def decode(self, types: Tensor, states: Tensor) -> Tensor:
        """The first arm's mean features for each type and state."""
        return self.in_chunks(self.arms.first_mean, types, states)

    def votes(self, cells: Cells, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of each cell for each row of `noise`, and q(c|x) of it by the arms in turn."""
        copies = self.augmenter(cells.type_features, noise)
        groups = copies.split(self.arms.n_arms)
        return copies, torch.cat([self._probabilities(group, cells) for group in groups])

    @torch.no_grad()
    def in_chunks(
        self,
        function: Callable[..., Tensor],
        *inputs: Cells | Tensor,
        at_once: int = CELLS_PER_CHUNK,
    ) -> Tensor:
        """Apply `function` on the model's device, a few rows at a time, and return to the CPU."""
        device, first = self.device, inputs[0]
        n_rows = first.n_cells if isinstance(first, Cells) else len(first)
        results, was_training = [], self.training
        self.eval()
        for start in range(0, max(n_rows, 1), at_once):
            rows = slice(start, start + at_once)
            parts = (x.take(rows) if isinstance(x, Cells) else x[rows] for x in inputs)
            results.append(function(*(part.to(device) for part in parts)).cpu())
        self.train(was_training)
        return torch.cat(results)

    def _probabilities(self, type_features: Tensor, cells: Cells) -> Tensor:
        log_types = self.arms.read(type_features, cells.state_features).log_types
        return log_types.clamp_min_(LOG_FLOOR).exp_()
