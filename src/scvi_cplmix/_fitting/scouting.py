"""Looks among all cells of large data for the clear types that a uniform sample would miss.

Each round sorts every cell into the groups that are known. It draws some cells of each group, half
of them those that fit it worst, and looks for islands among the drawn cells.
"""

import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from scvi_cplmix._config import Recipe, Settings, TypeRule
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._discovery import branches, islands, local
from scvi_cplmix._discovery.labels import compact, members
from scvi_cplmix._discovery.partition import Views, propose
from scvi_cplmix._features.gene_classifier import GeneClassifier
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._fitting import start

PILOT_CELLS = 5000
MAX_ROUNDS = 3
MIN_GROWTH = 1.5
"""Another round follows if the islands have grown in number by this factor."""
QUOTA = 8.0
"""A group gives this many times the root of its size to a round."""
MAX_DRAWN_VALUES = 2 * 10**8


class Chart(NamedTuple):
    """Some cells, and the island of each. Islands that differ only by batch are not yet joined."""

    rows: np.ndarray
    islands: np.ndarray


def scout(reader: CellReader, schema: Schema, settings: Settings, uniform: np.ndarray) -> Chart:
    """The cells that the last round drew, and those in the rows of the `uniform` sample."""
    pilot, drawn, groups = _pilot(reader, schema, settings)
    classifier = GeneClassifier()
    classifier.fit_centres(fit_space(classifier, pilot, drawn, groups), torch.from_numpy(groups))
    n_known = groups.max() + 1
    for _ in range(MAX_ROUNDS):
        rows, groups = _draw(pilot, classifier)
        drawn = pilot.sample(rows)
        points = fit_space(classifier, pilot, drawn, groups)
        groups = branches.find_islands(points, groups, partial(_views, pilot, drawn))
        classifier.fit_centres(points, torch.from_numpy(groups))
        del points
        if groups.max() + 1 < MIN_GROWTH * n_known:
            break
        n_known = groups.max() + 1
    others, nearest, *_ = _sorted(pilot, np.setdiff1d(uniform, rows), classifier)
    order = np.concatenate([rows, others]).argsort()
    return Chart(np.concatenate([rows, others])[order], np.concatenate([groups, nearest])[order])


def _pilot(
    reader: CellReader, schema: Schema, settings: Settings
) -> tuple[CellReader, Sample, np.ndarray]:
    """One untrained arm gives the first groups, and the effects of batches, from a few cells."""
    plain = replace(settings, n_types=None, n_arms=1, recipe=Recipe(n_count_steps=0))
    rna = Network(schema, plain).rna
    pilot = CellReader(rna, reader.dataset, smooth=False, device=reader.device)
    rows = reader.dataset.sample_rows(min(PILOT_CELLS, len(reader.training_rows())))
    with warnings.catch_warnings(action="ignore"):  # the real start says them again
        begun = start.fit_features(pilot, rows, np.zeros(0, int), plain)
    neighbours = start.neighbours(pilot, begun.sample.cells.type_features)
    return pilot, begun.sample, propose(start.views(pilot, begun, neighbours), TypeRule()).types


def fit_space(
    classifier: GeneClassifier, reader: CellReader, sample: Sample, groups: np.ndarray
) -> torch.Tensor:
    """Fit the classifier's space to a sample, and return its points at one depth."""
    model = reader.rna.projection
    assert isinstance(model, CountModel)  # the pilot's is, and so is that of any guided recipe
    expression = reader.expression_of(sample)
    points = classifier.fit_space(expression, torch.from_numpy(groups), model.mean, model.weight)
    return islands.deepened(points, groups, sample.cells.log_depth)


def _views(reader: CellReader, sample: Sample, places: np.ndarray, n_axes: int) -> Views:
    some = sample.take(places)
    views = local.look_again(some.counts, reader.expression_of(some), None, 1, n_axes).views
    return views._replace(counts=None)  # only the merge rule would read them


def _sorted(reader: CellReader, rows: np.ndarray, classifier: GeneClassifier) -> list[np.ndarray]:
    """The cells' rows, their nearest groups, how well they fit these, and their log depths."""
    # Filled in place: small arrays that outlive each chunk would keep its memory from being freed.
    groups = np.full(len(rows), -1)
    fit = np.zeros(len(rows))
    log_depth = np.zeros(len(rows))
    for filled, of_chunk, expression in reader.expression_chunks(rows):
        places = np.searchsorted(rows, filled)
        best = classifier.logits(classifier.points(expression)).max(1)
        groups[places] = best.indices.numpy()
        fit[places] = best.values.numpy()
        log_depth[places] = of_chunk.numpy()
    return [column[groups >= 0] for column in (rows, groups, fit, log_depth)]


def _draw(reader: CellReader, classifier: GeneClassifier) -> tuple[np.ndarray, np.ndarray]:
    """The rows and groups of some cells of each group."""
    rows, groups, fit, log_depth = _sorted(reader, reader.dataset.distinct_rows, classifier)
    roots = np.sqrt(np.bincount(groups))
    affordable = MAX_DRAWN_VALUES / len(classifier.mean) / roots.sum()
    halves = np.ceil(min(QUOTA, affordable) * roots / 2).astype(int)
    rng = np.random.default_rng(0)
    drawn = []
    for places, half in zip(members(groups), halves, strict=True):
        if len(places) > 2 * half:
            powers = np.vander(log_depth[places] - log_depth[places].mean(), 3)
            for_depth = powers @ np.linalg.lstsq(powers, fit[places])[0]
            worst, rest = np.split(places[np.argsort(fit[places] - for_depth)], [half])
            places = np.concatenate([worst, rng.choice(rest, half, replace=False)])
        drawn.append(places)
    chosen = np.sort(np.concatenate(drawn))
    return rows[chosen], compact(groups[chosen])
