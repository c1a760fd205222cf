"""Whether a gap or a gradient lies between groups of cells."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from scvi_cplmix._analysis import labels
from scvi_cplmix._discovery import gaps
from scvi_cplmix._discovery.labels import cross_table, members
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._taxonomy.levels import NO_TYPE, Level

MIN_SAMPLED = 100


class Points(NamedTuple):
    """Cells, in the features in which gaps are sought."""

    features: np.ndarray
    neighbours: np.ndarray
    evidence: np.ndarray
    is_panel: bool = False
    """Its cells are drawn to the reference's profiles, so their gaps say nothing."""

    @classmethod
    def of(cls, fitted: Fitted, cells: Cells) -> "Points":
        """From the cells' codes."""
        # Without the scores of older formats, which were fitted to these cells and widen every gap.
        codes = cells.type_features[:, : cells.state_features.shape[1]]
        # Codes have little noise, so near unit length the cells of a gradient pile up at its ends.
        softening = gaps.SOFTENING * (3 if isinstance(fitted.projection, CountModel) else 1)
        if len(codes) < 2:
            return cls(codes.numpy(), np.zeros((len(codes), 0), int), cells.evidence.numpy())
        neighbours = nearest_neighbours(gaps.lifted(codes))
        features, is_panel = gaps.softened(codes, softening), cells.of_leaves.shape[1] > 0
        return cls(features, neighbours.numpy(), cells.evidence.numpy(), is_panel)

    def touching(self, groups: np.ndarray, n_groups: int) -> np.ndarray:
        """A mask of the pairs of groups that hold neighbours. No gradient joins any others."""
        size = n_groups + 1
        links = cross_table(groups[:, None] + 1, groups[self.neighbours] + 1, (size, size))
        return (links + links.T)[1:, 1:] > 0

    def lead(self, places: np.ndarray, first: Tensor, second: Tensor) -> np.ndarray:
        """For some cells, the evidence for the best of some categories over that of others."""
        ours, theirs = (self.evidence[np.ix_(places, side.numpy())] for side in (first, second))
        return ours.max(1) - theirs.max(1)

    def bridges(self, groups: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The bridge densities of the `wanted` pairs, and 0 for others. NaN for a lone cell."""
        kept = groups != NO_TYPE
        has_cells = np.bincount(groups[kept], minlength=len(wanted)) > 1
        measurable = np.outer(has_cells, has_cells) & (not self.is_panel)
        wanted = wanted & measurable & ~np.eye(len(wanted), dtype=bool)
        table = np.zeros(wanted.shape)
        if wanted.any():
            table = gaps.bridge_densities(self.features[kept], groups[kept], wanted)
        return np.where(measurable, table, np.nan)


def sample_rows(reader: CellReader, groups: np.ndarray) -> np.ndarray:
    """All distinct cells, or a sample that has some of each group."""
    distinct = pd.Series(groups)[reader.dataset.distinct_rows]
    return np.union1d(reader.training_rows(), distinct.groupby(distinct).head(MIN_SAMPLED).index)


def between_groups(fitted: Fitted, points: Points, leaves: np.ndarray, level: Level) -> np.ndarray:
    """The bridge densities of a level's groups. Groups of types have that of their closest two."""
    types = fitted.types.default
    if len(level.names) >= len(types.names):
        return _measured(fitted, points, level.of_cells(leaves), level)
    group = level.of_leaf[[fitted.types.tree.rows[node][0] for node in types.nodes]].numpy()
    bridges = np.full((len(level.names),) * 2, np.nan)
    of_types = _measured(fitted, points, types.of_cells(leaves), types)
    np.fmax.at(bridges, np.ix_(group, group), of_types)
    np.fill_diagonal(bridges, 0)
    return bridges


def _measured(fitted: Fitted, points: Points, groups: np.ndarray, level: Level) -> np.ndarray:
    """Of each group with its nearest, and with any that it touches."""
    n_groups = len(level.names)
    is_nearest = labels.nearest_types(fitted.types, level)[:, None] == np.arange(n_groups)
    bridges = points.bridges(groups, is_nearest | points.touching(groups, n_groups))
    islands = fitted.network.rna.gene_classifier.islands
    if not len(islands) or fitted.schema.labels_key is not None:  # labels make no gap
        return bridges
    # The codes may not show the gap between two islands, so it is measured in the genes too.
    places = members(groups + 1)[1:]
    own = [fitted.types.categories[level.of_leaf == k].unique() for k in range(n_groups)]
    for a, b in zip(*np.nonzero(np.triu(bridges > 0)), strict=True):
        if not torch.isin(islands[own[a]], islands[own[b]]).any():
            in_genes = gaps.dip(*(points.lead(places[k], own[b], own[a]) for k in (a, b)))
            bridges[a, b] = bridges[b, a] = min(bridges[a, b], in_genes)
    return bridges


def separation(bridges: np.ndarray) -> np.ndarray:
    """In a word, and none where there is no measure."""
    return np.select([bridges < gaps.GAP_BELOW, bridges >= 0], ["gap", "gradient"], "")


def table(fitted: Fitted, reader: CellReader, level: Level) -> pd.DataFrame:
    """Of all pairs of the groups that have cells here."""
    reader.require_model_genes("`get_type_connectivity`")
    leaves = labels.leaves_of(fitted, reader)
    groups = level.of_cells(leaves)
    rows, cells = reader.collect(sample_rows(reader, groups))
    bridges = between_groups(fitted, Points.of(fitted, cells), leaves[rows], level)
    present = np.unique(groups[groups != NO_TYPE])
    names = pd.Index([level.names[k] for k in present], name="type")
    return pd.DataFrame(np.nan_to_num(bridges[np.ix_(present, present)]), names, names)
