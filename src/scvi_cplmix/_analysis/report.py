"""Which types are real."""

import numpy as np
import pandas as pd

from scvi_cplmix._analysis import copies, flags, labels, modalities
from scvi_cplmix._analysis.sums import Sums
from scvi_cplmix._discovery.gaps import GAP_BELOW, SOFTENING, bridge_densities, softened
from scvi_cplmix._discovery.labels import cross_table
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._taxonomy.catalogue import LEVELS, NO_TYPE, joined

N_PARTING_GENES = 5
MIN_SAMPLED = 100


def type_report(fitted: Fitted, reader: CellReader, level_name: str) -> pd.DataFrame:
    """One row for each type."""
    level = fitted.types.level(level_name)
    names, summaries = level.names, fitted.types.summaries
    groups, nearest = (
        labels.types_of(fitted, reader, level),
        labels.nearest_types(fitted.types, level),
    )
    sums = Sums.of(reader.dataset, groups, len(names))
    genes, batches = reader.dataset.genes, reader.layout.batches
    rows, sample = reader.collect(_sample_with_all_types(reader, groups))
    totals, n_genes = np.hstack(
        [(c.sum(1), np.diff(c.indptr)) for _, c in reader.dataset.all_genes(rows)]
    )
    votes = copies.votes(fitted, sample, level, pooled=True)
    measured = pd.DataFrame(
        {"depth": totals, "genes": n_genes, "agreement": copies.agreement(votes)}
    )
    by_type = measured.groupby(groups[rows])
    depth, detected = by_type[["depth", "genes"]].median().reindex(range(len(names))).to_numpy().T
    bridges = _bridges(fitted, sample, groups[rows], nearest)
    codes = np.zeros_like(groups) if batches is None else batches.codes.astype(int)
    by_batch = cross_table(groups[groups >= 0], codes[groups >= 0], (len(names), codes.max() + 1))
    parents = flags.doublet_parents(sums, depth)
    above = np.argsort(
        -sums.effect_size(others := sums.take(nearest)) * sums.specificity(others), 1
    )[:, :N_PARTING_GENES]
    report = pd.DataFrame(
        {
            "n_cells": sums.n_cells[:, 0],
            "stability": level.means(fitted.types.stability, summaries.sizes)[
                :, LEVELS.index(level_name)
            ].numpy(),
            "agreement": by_type["agreement"].mean().reindex(range(len(names))).to_numpy(),
            "nearest_type": [names[k] for k in nearest],
            "separation": np.select([bridges < GAP_BELOW, bridges >= 0], ["gap", "gradient"], ""),
            "bridge_density": bridges,
            "parting_genes": [", ".join(map(str, genes.symbols[best])) for best in above],
            "largest_batch_share": by_batch.max(1) / by_batch.sum(1).clip(1),
            "median_depth": depth,
            "median_genes": detected,
            "doublet": [pair is not None for pair in parents],
            "doublet_of": [" + ".join(names[k] for k in pair or ()) for pair in parents],
            "one_batch": flags.from_one_batch(by_batch),
            "low_quality": flags.low_quality(
                sums, genes, depth / np.median(totals), detected / np.median(n_genes)
            ),
        },
        pd.Index(names, name="type"),
    )
    if batches is None:
        report["largest_batch_share"] = np.nan
    if len(names) == 1:
        report[["nearest_type", "parting_genes"]] = ""
    return (
        report.assign(**modalities.support(fitted, reader, level))
        if reader.layout.modalities
        else report
    )


def consensus(fitted: Fitted, reader: CellReader) -> pd.DataFrame:
    """How one arm's types fall among another's."""
    level = fitted.types.default
    rows = _sample_with_all_types(reader, labels.types_of(fitted, reader, level))
    votes = copies.votes(fitted, reader.collect(rows)[1], level, pooled=True)
    size = len(level.names) + 1
    table = cross_table(votes.numpy() + 1, votes.roll(1, -1).numpy() + 1, (size, size))[1:, 1:]
    return pd.DataFrame(table / table.sum(1, keepdims=True).clip(1), level.names, level.names)


def merge_scores(fitted: Fitted) -> pd.DataFrame:
    """One row for each merge."""
    _, settings, scores = fitted.types, fitted.settings, np.array(fitted.progress.merge_scores)
    n_left = pd.RangeIndex(len(scores), 0, -1, name="n_types")
    merged = np.cumprod(scores >= 0).astype(bool) | (n_left >= settings.max_types)
    if settings.n_types is not None:
        merged = n_left >= settings.n_types
    types, joins = fitted.types, []
    name_of = dict(zip(types.categories.tolist(), types.leaf_names, strict=True))
    for sides in fitted.progress.merge_sides or [[[], []]] * len(scores):
        names = [list(dict.fromkeys(name_of[k] for k in side if k in name_of)) for side in sides]
        joins.append(" | ".join(map(joined, names)) if all(names) and names[0] != names[1] else "")
    return pd.DataFrame({"score": scores, "merged": merged, "joins": joins}, n_left)


def _sample_with_all_types(reader: CellReader, groups: np.ndarray) -> np.ndarray:
    types = pd.Series(groups)[reader.dataset.distinct_rows]
    return np.union1d(reader.training_rows(), types.groupby(types).head(MIN_SAMPLED).index)


def _bridges(fitted: Fitted, cells: Cells, groups: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    kept, own = groups != NO_TYPE, np.arange(len(nearest))
    sizes = np.bincount(groups[kept], minlength=len(own))
    measurable = (nearest != own) & (np.minimum(sizes, sizes[nearest]) > 1)
    if not measurable.any():
        return np.full(len(own), np.nan)
    wanted = (nearest[:, None] == own) & measurable[:, None]
    # Without the scores of older formats, which were fitted to these cells and widen every gap.
    components = cells.type_features[:, : cells.state_features.shape[1]]
    # Codes have little noise, so near unit length the cells of a gradient pile up at its ends.
    softening = 3 * SOFTENING if isinstance(fitted.projection, CountModel) else SOFTENING
    table = bridge_densities(softened(components, softening)[kept], groups[kept], wanted)
    return np.where(measurable, table[own, nearest], np.nan)
