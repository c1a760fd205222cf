"""Scores each cell as a doublet, by a network that tells the data's cells from sums of two."""

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize

from scvi_cplmix._discovery.discriminant import direction
from scvi_cplmix._discovery.labels import members
from scvi_cplmix._features.cells import Cells, group_sums
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._features.thinning import kept_by_chance
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._query.reading import PanelReader
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy.levels import NO_TYPE

MIN_CELLS = 50
N_SUMS = 4000
N_HIDDEN, N_STEPS, BATCH_SIZE, LEARNING_RATE = 128, 150, 256, 0.02
N_NEAREST = 4
NOISE = 0.5
"""On the network's input, so that it cannot learn the data's own doublets by heart."""
PRIOR_LOG_ODDS = -1.8
MOST_BY_DEPTH = 0.5
"""What a cell's depth, against that of its type and batch, can add to the log-odds."""
ONE_TYPE = 0.85
"""Two cells of one type would give it all of the chance, and two types half each."""
LIKELY = 0.5


class Scorer(nn.Module):
    """Its first output is the log-odds of a sum of two cells. The others are those of its types."""

    def __init__(self, centres: Tensor, n_types: int):
        super().__init__()
        self.centres = centres
        self.n_nearest = min(N_NEAREST, len(centres))
        self.layers = nn.Sequential(
            nn.Linear(centres.shape[1] + self.n_nearest, N_HIDDEN),
            nn.GELU(),
            nn.Linear(N_HIDDEN, 1 + n_types),
        )

    def inputs(self, cells: Cells) -> Tensor:
        """The code, and how near it is to the nearest types. A doublet is near two of them."""
        directions = direction(cells.state_features)
        nearness = (directions @ self.centres.T).topk(self.n_nearest).values
        return torch.cat([directions, nearness - nearness.mean(1, keepdim=True)], 1)


@seeded(0)
def fit(fitted: Fitted, reader: CellReader, sample: Sample) -> Scorer | None:
    """To a sample of the reader's cells.

    Too few cells get none. Nor does a panel, whose features are those of single profiles.
    """
    if len(sample.rows) < MIN_CELLS or isinstance(reader, PanelReader):
        return None
    pairs = _pairs(reader.layout.design.take(sample.rows).groups(fitted.schema.covariates.blocks))
    types = fitted.groups(sample.cells, fitted.types.default)
    present, places = types.unique(return_inverse=True)
    centres = normalize(group_sums(direction(sample.cells.state_features), places, len(present)))
    scorer = Scorer(centres, len(fitted.types.names))
    cells, sums = (scorer.inputs(x) for x in (sample.cells, _summed(reader, sample, pairs)))
    with torch.enable_grad():
        _train(scorer.layers, cells, sums, types[pairs].T)
    return scorer.requires_grad_(False)


def judged(scorer: Scorer | None, cells: Cells) -> list[Tensor]:
    """The log-odds by expression alone, and the two types that a doublet would be of."""
    if scorer is None:
        return [torch.full([cells.n_cells], torch.nan), torch.full((cells.n_cells, 2), NO_TYPE)]
    output = scorer.layers(scorer.inputs(cells))
    chances = output[:, 1:].softmax(1)
    most, first = chances.max(1)
    second = chances.scatter(1, first[:, None], 0).argmax(1).where(most <= ONE_TYPE, first)
    return [output[:, 0], torch.stack([first, second], 1).sort().values]


def scores(
    log_odds: np.ndarray, types: np.ndarray, log_depth: np.ndarray, groups: list[np.ndarray]
) -> np.ndarray:
    """From 0 to 1, with each cell's depth set against that of others in the same `groups`.

    Two cells of one type look much like one typical cell, so they are never `LIKELY`.
    """
    usual = pd.Series(log_depth).groupby(groups).transform("median").to_numpy()
    by_depth = MOST_BY_DEPTH * (log_depth - usual).clip(-1, 1)
    chance = expit(log_odds + by_depth + PRIOR_LOG_ODDS)
    return np.where(types[:, 0] == types[:, 1], LIKELY * chance, chance)


def named(types: np.ndarray, score: np.ndarray, names: list[str]) -> pd.Categorical:
    """Such as ``"B + T"``, for the likely doublets."""
    is_likely = score > LIKELY
    result = np.full(len(score), None)
    result[is_likely] = [f"{names[first]} + {names[second]}" for first, second in types[is_likely]]
    return pd.Categorical(result, pd.Index(sorted(set(result[is_likely])), dtype=str))


def _pairs(batches: np.ndarray) -> np.ndarray:
    """Two rows of cells. Only those of one batch can share a droplet."""
    rng = np.random.default_rng(0)
    partners = np.zeros((N_SUMS // len(batches) + 1, len(batches)), int)
    for places in members(batches):
        partners[:, places] = rng.choice(places, (len(partners), len(places)))
    chosen = rng.permutation(partners.size)[:N_SUMS]
    return np.stack([chosen % len(batches), partners.ravel()[chosen]])


def _summed(reader: CellReader, sample: Sample, pairs: np.ndarray) -> Cells:
    """At the depth of the deeper cell, so that the network cannot go by depth."""
    rng = np.random.default_rng(0)
    depths = sample.counts.sum(1)[pairs]
    shares = depths.max(0) / depths.sum(0)
    counts = kept_by_chance(sample.counts[pairs[0]] + sample.counts[pairs[1]], shares, rng)
    return reader.unsmoothed().cells(sample.rows[pairs[0]], counts)


def _train(network: nn.Module, cells: Tensor, sums: Tensor, parents: Tensor) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=N_STEPS)
    is_sum = (torch.arange(2 * BATCH_SIZE) >= BATCH_SIZE).float()
    for _ in range(N_STEPS):
        rows, pairs = (torch.randint(len(x), [BATCH_SIZE]) for x in (cells, sums))
        inputs = torch.cat([cells[rows], sums[pairs]])
        output = network(inputs + NOISE * torch.randn_like(inputs))
        # The data hold doublets too, which must not count as examples of single cells.
        weights = (-output[:, 0].detach() - PRIOR_LOG_ODDS).sigmoid().maximum(is_sum)
        loss = binary_cross_entropy_with_logits(output[:, 0], is_sum, weights)
        of_types = output[BATCH_SIZE:, 1:].repeat_interleave(2, 0)
        naming = cross_entropy(
            of_types, parents[pairs].ravel(), ignore_index=NO_TYPE, reduction="sum"
        )
        optimizer.zero_grad()
        (loss + 0.1 * naming / BATCH_SIZE).backward()
        optimizer.step()
        schedule.step()
