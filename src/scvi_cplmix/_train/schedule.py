"""The course of one training run: its minibatches, its loss and its learning rate."""

import math

import torch
from torch import Tensor, nn
from torch.optim import Adam
from torch.optim.lr_scheduler import LambdaLR

from scvi_cplmix._discovery.neighbours import nearest_neighbours, random_walk
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._graph.prior import GraphPrior, Links, PairwiseStatePrior
from scvi_cplmix._nn.coupling import COUPLINGS
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._train.reconstruction import Counts

AUGMENTER_PACE = 4
PAIRWISE_PACE = 10
AUGMENTER_WARMUP = 0.1
GUIDANCE_WEIGHT = 30.0
RARITY_WEIGHT = 0.7
DECODED_SHARE = 0.25
"""Decoding genes is most of a step, so only this share of a minibatch is reconstructed."""
SHALLOW_SHARE = 0.5
"""Of the copies, those that are the cell itself with fewer counts."""


class Schedule:
    """Leads a mixture through training on a fixed set of cells.

    `targets` are arms by cells: the label that each arm is drawn to, or -1 for none. With
    `counts`, the arms reconstruct those. `shallow` has the type features of each cell, thinned.
    """

    def __init__(
        self,
        mixture: Mixture,
        cells: Cells,
        progress: Progress,
        batch_size: int,
        targets: Tensor | None = None,
        neighbours: Tensor | None = None,
        graph_prior: GraphPrior | None = None,
        links: Links | None = None,
        counts: Counts | None = None,
        shallow: Tensor | None = None,
    ):
        self.counts = counts
        self.shallow = shallow
        self.mixture, self.cells, self.progress, self.targets = mixture, cells, progress, targets
        self.graph_prior, self.links, self.batch_size = (
            graph_prior,
            links,
            min(batch_size, cells.n_cells),
        )
        self.learned = nn.ModuleList([mixture] if graph_prior is None else [mixture, graph_prior])
        if neighbours is None:
            walks = mixture.recipe.augmenter in ("neighbours", "walk")
            neighbours = (
                nearest_neighbours(cells.type_features)
                if walks
                else torch.arange(cells.n_cells)[:, None]
            )
        self.neighbours = neighbours
        # The augmenter meets the cells of rare types more often, or it would blur those types.
        labels = (
            torch.zeros(cells.n_cells, dtype=torch.long) if targets is None else targets.amax(0) + 1
        )
        self.teaching_weights = labels.bincount()[labels].float().pow(-RARITY_WEIGHT).cumsum(0)
        self.others: list[tuple[Schedule, Cells]] = []

    def add(self, other: "Schedule", paired: Cells) -> None:
        """Train another modality's arms too. `paired` are its cells in this one's features."""
        self.others.append((other, paired))
        self.learned.append(other.mixture)

    def to(self, device: torch.device) -> None:
        """Keep the cells on the device that trains."""
        self.cells, self.neighbours = self.cells.to(device), self.neighbours.to(device)
        self.teaching_weights = self.teaching_weights.to(device)
        self.targets = None if self.targets is None else self.targets.to(device)
        self.shallow = None if self.shallow is None else self.shallow.to(device)
        self.others = [(other, paired.to(device)) for other, paired in self.others]
        for other, _ in self.others:
            other.to(device)

    def optimizer(self, learning_rate: float, *, fused: bool = True) -> tuple[Adam, LambdaLR]:
        """Adam and its schedule. What a guided start leaves far from its goal learns faster."""
        mixture, paces = self.mixture, {}
        if mixture.recipe.guided:
            paces = {
                p: AUGMENTER_PACE
                for part in (self, *(other for other, _ in self.others))
                for p in part.mixture.augmenter.parameters()
            }
            if isinstance(self.graph_prior, PairwiseStatePrior):
                paces |= dict.fromkeys(mixture.arms.state_parameters(), PAIRWISE_PACE)
        groups = [
            {
                "params": [p for p in self.learned.parameters() if paces.get(p, 1) == pace],
                "lr": pace * learning_rate,
            }
            for pace in sorted({1, *paces.values()})
        ]
        adam = Adam(groups, learning_rate, fused=fused)
        return adam, LambdaLR(adam, lambda _: self._learning_rate_factor())

    def _learning_rate_factor(self) -> float:
        """From 1 to 0 along a cosine, so that no noisy step has the last word. Unguided, 1."""
        return (
            (1 + math.cos(math.pi * self.progress.share_done)) / 2
            if self.mixture.recipe.guided
            else 1.0
        )

    def step(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of a new minibatch of each modality, and its terms."""
        loss, terms, *_ = self._own_step()
        for number, (other, paired) in enumerate(self.others, 1):
            own_loss, _, rows, log_types = other._own_step()
            # The other modality's arms learn from these. It has had its say in their targets.
            with torch.no_grad():
                partner = self.mixture.arms.read(
                    paired.type_features[rows], paired.state_features[rows]
                ).log_types
            coupling = COUPLINGS[self.mixture.recipe.coupling](log_types, partner).mean()
            terms[f"loss_{number}"], terms[f"coupling_{number}"] = own_loss, coupling
            loss = loss + own_loss + self.mixture.recipe.coupling_weight * len(partner) * coupling
        return loss, terms | {"loss": loss}

    def _own_step(self) -> tuple[Tensor, dict[str, Tensor], Tensor, Tensor]:
        """The loss, its terms, the rows of the minibatch, and the arms' log q(c|x) of them."""
        mixture = self.mixture
        rows = torch.randint(self.cells.n_cells, (self.batch_size,), device=self.neighbours.device)
        cells, teaching = self.cells.take(rows), self._teach_augmenter()
        decoded = rows[: math.ceil(DECODED_SHARE * len(rows))]
        observed = None if self.counts is None else self.counts.observed(decoded)
        copies = self._copies(rows, cells.type_features)
        unseen = None if self.targets is None else self.targets[:, rows] < 0
        loss, terms, log_types = mixture(cells, copies, observed, unseen)
        loss = loss + sum(teaching.values())
        if self.targets is not None:
            wanted = self.targets[:, rows].expand(len(log_types), -1, -1)
            terms["guidance"] = (
                nn.functional.nll_loss(
                    log_types.flatten(0, 2), wanted.flatten(), ignore_index=-1, reduction="sum"
                )
                / wanted.numel()
            )
            loss = loss + GUIDANCE_WEIGHT * mixture.elbo_weight * terms["guidance"]
        if self.links is not None and self.graph_prior is not None:
            terms["graph"] = self.graph_prior(mixture.arms, mixture.log_prior, self.links, cells)
            loss = loss + mixture.elbo_weight * terms["graph"]
        return loss, {"loss": loss, **terms, **teaching}, rows, log_types[0]

    def _copies(self, rows: Tensor, features: Tensor) -> Tensor:
        copies = self._augmented(rows, features)
        if self.shallow is None:
            return copies
        is_shallow = torch.rand_like(copies[..., :1]) < SHALLOW_SHARE
        return self.shallow[rows].where(is_shallow, copies)

    def _augmented(self, rows: Tensor, features: Tensor) -> Tensor:
        n_arms = self.mixture.arms.n_arms
        if self.mixture.recipe.augmenter == "walk":
            ends = random_walk(self.neighbours, rows.repeat(n_arms))
            return self.cells.type_features[ends.view(n_arms, -1)]
        if self.progress.share_done < AUGMENTER_WARMUP:
            return features.expand(n_arms, -1, -1)
        return self.mixture.augmenter.sample(features, n_arms)

    def _teach_augmenter(self) -> dict[str, Tensor]:
        features = self.cells.type_features
        draws = torch.rand(self.batch_size, device=features.device) * self.teaching_weights[-1]
        rows = torch.searchsorted(self.teaching_weights, draws)
        return self.mixture.augmenter.loss(
            features[rows], features[random_walk(self.neighbours, rows)]
        )
