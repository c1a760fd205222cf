"""Makes types of the islands that the arms' codes do not tell apart."""

from functools import partial

import numpy as np
import torch
from scipy import sparse

from scvi_cplmix._config import MIN_TYPE_SIZE
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._discovery import islands
from scvi_cplmix._discovery.labels import compact, cross_table, members
from scvi_cplmix._discovery.partition import Context
from scvi_cplmix._features.gene_classifier import GeneClassifier
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitting.scouting import Chart, fit_space

LEAST_OVERLAP = 0.5
"""Below it, a covariate explains most of which of two groups a cell is in."""


class Divider:
    """A revision of the arms' types. If it adds any, it leaves a classifier for them."""

    def __init__(self, reader: CellReader, sample: Sample, chart: Chart, max_types: int):
        self.reader = reader
        self.sample = sample
        self.islands = compact(chart.islands[np.searchsorted(chart.rows, sample.rows)])
        self.max_types = max_types
        self.classifier: GeneClassifier | None = None
        self.n_types_wanted = 0

    def __call__(self, types: np.ndarray, _: Context) -> np.ndarray:
        """Each type stays on the island that has most of its cells. Other islands become types."""
        table = cross_table(types, self.islands)
        homes = table.argmax(1)
        is_free = ~np.isin(np.arange(table.shape[1]), homes) & (table.sum(0) >= MIN_TYPE_SIZE)
        if not is_free.any():
            return types
        classifier = GeneClassifier()
        points = fit_space(classifier, self.reader, self.sample, self.islands)
        # A stray cell follows its island, wherever that leaves no doubt of its type.
        is_settled = np.bincount(homes, minlength=len(is_free)) == 1
        hosts = np.where(is_free, table.argmax(0), -1)
        hosts[homes[is_settled[homes]]] = np.flatnonzero(is_settled[homes])
        whole = np.where(hosts[self.islands] >= 0, hosts[self.islands], types)
        parts = self._parts(points, whole, np.where(is_free[self.islands], self.islands + 1, 0))
        divided = self._numbered(whole, parts)
        if divided.max() == types.max():
            return types
        classifier.fit_centres(points, torch.from_numpy(divided))
        new_islands = len(is_free) + np.arange(divided.max() + 1 - len(homes))
        classifier.islands = torch.from_numpy(compact(np.concatenate([homes, new_islands])))
        self.classifier = classifier
        return divided

    def _parts(self, points: torch.Tensor, types: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Within each type, the `parts` that stay apart once batches are allowed for. 0 is home."""
        kept = np.zeros_like(parts)
        for places in members(types):
            design = self.reader.layout.design.known[self.sample.rows[places]]
            confounded = partial(_are_confounded, design, self.reader.rna.covariates)
            joined = islands.joined(points[places], compact(parts[places]), confounded)
            home = joined[parts[places].argmin()]
            kept[places] = np.where(joined == home, 0, joined + 1)
        return kept

    def _numbered(self, types: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """The new types follow the old, the largest first and as many as there is room for."""
        is_new = parts > 0
        new = compact((types * (parts.max() + 1) + parts)[is_new])
        rank = np.argsort(-np.bincount(new), kind="stable").argsort()[new]
        numbers = types.max() + 1 + rank
        self.n_types_wanted = int(numbers.max(initial=types.max())) + 1
        divided = types.copy()
        divided[is_new] = np.where(numbers < self.max_types, numbers, types[is_new])
        return divided


def _are_confounded(
    design: sparse.csr_array, covariates: Covariates, first: np.ndarray, second: np.ndarray
) -> bool:
    """Whether the cells at two sets of places hardly ever share the value of some covariate."""
    sides = design[first], design[second]
    tables = [np.stack([side[:, block].sum(0) for side in sides]) for block in covariates.blocks]
    for column in range(design.shape[1] - len(covariates.moments), design.shape[1]):
        values = [side[:, [column]].toarray() for side in sides]
        border = (values[0].mean() + values[1].mean()) / 2
        tables.append(np.array([[(x > border).sum(), (x <= border).sum()] for x in values]))
    return any(_overlap(table) < LEAST_OVERLAP for table in tables)


def _overlap(table: np.ndarray) -> float:
    """How often two cells of one level are of different groups, over chance. Rows are groups."""
    totals = table.sum(0)
    shared = totals > 1
    if not shared.any():
        return 1.0
    mixed = (table[0] * table[1] / (totals - 1).clip(1))[shared].sum() / totals[shared].sum()
    sizes = table.sum(1)
    return float(mixed * sizes.sum() * (sizes.sum() - 1) / sizes.prod())
