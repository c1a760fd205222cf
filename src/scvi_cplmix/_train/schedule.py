"""The course of one training run: its minibatches, its stages and its revision of the types."""

import math

import torch
from torch import Tensor
from torch.optim import Adam
from torch.optim.lr_scheduler import LambdaLR

from scvi_cplmix._features.cells import Cells
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._graph.prior import GraphPrior, Links, StatePrior, TypePrior
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._partition import merging, partition
from scvi_cplmix._partition.gaps import Points
from scvi_cplmix._partition.neighbours import (
    nearest_neighbours,
    random_walk,
    shared_neighbour_graph,
)
from scvi_cplmix._seeding import seeded

AUGMENTER_PACE = 4
LINKED_STATE_PACE = 10
AUGMENTER_WARMUP = 0.1
REVISION_AT = 0.5
GUIDANCE_WEIGHT = 30.0


class Schedule:
    """Leads a mixture through training on a fixed set of cells.

    The arms start from clusters that are finer than types. Halfway, those that no gap parts and
    that the arms confuse are merged, and the arms go on from the merged types.
    """

    def __init__(
        self,
        mixture: Mixture,
        cells: Cells,
        progress: Progress,
        *,
        n_types: int | None,
        max_types: int,
        batch_size: int,
        graph_prior: GraphPrior | None = None,
        links: Links | None = None,
    ):
        self.mixture, self.cells, self.progress, self.links = mixture, cells, progress, links
        self.graph_prior = graph_prior
        self.learned = torch.nn.ModuleList([mixture] + [graph_prior] * (graph_prior is not None))
        self.n_types, self.max_types = n_types, max_types
        self.batch_size = min(batch_size, cells.n_cells)
        self.target: Tensor | None = None
        self.neighbours = torch.arange(cells.n_cells)[:, None]
        self.teaching_weights = torch.ones(cells.n_cells).cumsum(0)
        if mixture.recipe.guided or mixture.recipe.augmenter == "neighbours":
            self.neighbours = nearest_neighbours(cells.type_features)
        if mixture.recipe.guided:
            self.graph = shared_neighbour_graph(self.neighbours)
            if progress.started:
                self._aim_at(mixture.types(cells))
            else:
                self.initialise(
                    torch.from_numpy(
                        partition.start(self.graph, Points.of(cells), n_types, mixture.arms.n_slots)
                    )
                )
        progress.started = True

    def to(self, device: torch.device) -> None:
        """Keep the cells on the device that trains."""
        self.cells, self.teaching_weights = self.cells.to(device), self.teaching_weights.to(device)
        self.neighbours = self.neighbours.to(device)
        self.target = None if self.target is None else self.target.to(device)

    def optimizer(self, learning_rate: float) -> tuple[Adam, LambdaLR]:
        """Adam and its schedule. What a guided start leaves far from its goal learns faster."""
        mixture, paces = self.mixture, {}
        if mixture.recipe.guided:
            paces = dict.fromkeys(mixture.augmenter.parameters(), AUGMENTER_PACE)
            if isinstance(self.graph_prior, StatePrior):
                paces |= dict.fromkeys(mixture.arms.state_parameters(), LINKED_STATE_PACE)
        groups = [
            {
                "params": [p for p in self.learned.parameters() if paces.get(p, 1) == pace],
                "lr": pace * learning_rate,
            }
            for pace in sorted({1, *paces.values()})
        ]
        adam = Adam(groups, learning_rate, fused=True)
        return adam, LambdaLR(adam, lambda _: self._learning_rate_factor())

    def _learning_rate_factor(self) -> float:
        """From 1 to 0 in each half, so that no noisy step sways the revision. Unguided, it is 1."""
        past = self.progress.share_done / REVISION_AT % 1
        return (1 + math.cos(math.pi * past)) / 2 if self.mixture.recipe.guided else 1.0

    def step(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of a new minibatch, and its terms."""
        mixture = self.mixture
        device = self.cells.type_features.device
        rows = torch.randint(self.cells.n_cells, (self.batch_size,), device=device)
        cells = self.cells.take(rows)
        teaching = self._teach_augmenter()
        if self.progress.share_done < AUGMENTER_WARMUP:
            copies = cells.type_features.expand(mixture.arms.n_arms, -1, -1)
        else:
            copies = mixture.augmenter.sample(cells.type_features, mixture.arms.n_arms)
        loss, terms, log_types = mixture(cells, copies, coupled=self.types_are_final)
        loss = loss + sum(teaching.values())
        if self.target is not None:
            terms["guidance"] = -(self.target[rows] * log_types).sum(-1).mean()
            loss = loss + GUIDANCE_WEIGHT * mixture.elbo_weight * terms["guidance"]
        if self.links is not None and self.graph_prior is not None:
            terms["graph"] = self.graph_prior(mixture.arms, mixture.log_prior, self.links, cells)
            loss = loss + mixture.elbo_weight * terms["graph"]
        return loss, {"loss": loss, **terms, **teaching}

    def _teach_augmenter(self) -> dict[str, Tensor]:
        features = self.cells.type_features
        draws = torch.rand(self.batch_size, device=features.device) * self.teaching_weights[-1]
        rows = torch.searchsorted(self.teaching_weights, draws)
        relatives = random_walk(self.neighbours, rows)
        return self.mixture.augmenter.loss(features[rows], features[relatives])

    @property
    def types_are_final(self) -> bool:
        """Whether the arms have the types that they will end with, and so are coupled."""
        return self.progress.revised or not self.mixture.recipe.guided

    @property
    def revision_is_due(self) -> bool:
        """Whether to revise the types before the next step."""
        return not self.types_are_final and self.progress.share_done >= REVISION_AT

    @seeded(0)
    def revise(self) -> Tensor:
        """New labels for the cells, after merging, splitting and dropping the arms' types."""
        assert self.target is not None, "only a guided run is revised"
        votes = self.mixture.pooled_votes(self.cells)
        voted = merging.cross_table(
            votes.numpy(), votes.roll(1, -1).numpy(), self.mixture.arms.n_types
        )
        found = partition.revise(
            self.target.argmax(1).cpu().numpy(),
            voted,
            self.graph,
            Points.of(self.cells),
            self.n_types,
            self.max_types,
            domains=isinstance(self.graph_prior, TypePrior),
        )
        self.progress.merge_scores, self.progress.n_types_wanted = (
            found.merge_scores,
            found.n_types_wanted,
        )
        return torch.from_numpy(found.labels)

    def initialise(self, labels: Tensor) -> None:
        """Restart the arms' types from `labels`, which guide them from here on."""
        links = self.links if isinstance(self.graph_prior, StatePrior) else None
        self.mixture.initialise(self.cells, labels, links and links.unshared_covariance)
        self._aim_at(labels)
        self.progress.revised = self.progress.started

    def _aim_at(self, labels: Tensor) -> None:
        """Aim at the labels around each cell. Where they differ, the arms' present view decides."""
        around = torch.cat([labels[:, None], labels[self.neighbours.cpu()]], 1)
        weights = self.mixture.type_probabilities(self.cells).clamp_min(1e-12)
        weights *= torch.zeros_like(weights).scatter_add_(1, around, torch.ones(around.shape)) ** 2
        # The augmenter meets the cells of rare types more often, or it would blur those types.
        weight = labels.bincount()[labels].float().pow(-0.7)
        self.teaching_weights = weight.cumsum(0).to(self.cells.type_features.device)
        self.target = (weights / weights.sum(1, keepdim=True)).to(self.cells.type_features.device)
