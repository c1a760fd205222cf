"""Which types are real."""

import numpy as np
import pandas as pd

from scvi_cplmix._analysis import connectivity, copies, flags, labels, modalities
from scvi_cplmix._analysis.sums import Sums
from scvi_cplmix._discovery.labels import cross_table
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._taxonomy.levels import NO_TYPE, Level

N_NAMES_LISTED = 3


def type_report(fitted: Fitted, reader: CellReader, level: Level) -> pd.DataFrame:
    """One row for each type."""
    names = level.names
    groups, nearest = (
        labels.types_of(fitted, reader, level),
        labels.nearest_types(fitted.types, level),
    )
    sums = Sums.of(reader.dataset, groups, len(names))
    genes, batches = reader.dataset.genes, reader.layout.batches
    rows, sample = reader.collect(connectivity.sample_rows(reader, groups))
    totals, n_genes = np.hstack(
        [(c.sum(1), np.diff(c.indptr)) for _, c in reader.dataset.all_genes(rows)]
    )
    votes = copies.votes(fitted, sample, level, pooled=True)
    measured = pd.DataFrame(
        {"depth": totals, "genes": n_genes, "agreement": copies.agreement(votes)}
    )
    by_type = measured.groupby(groups[rows])
    depth, detected = by_type[["depth", "genes"]].median().reindex(range(len(names))).to_numpy().T
    points = connectivity.Points.of(fitted, sample)
    of_pairs = connectivity.between_groups(fitted, points, fitted.leaves(sample).numpy(), level)
    own = np.arange(len(names))
    bridges = np.where(nearest == own, np.nan, of_pairs[own, nearest])
    codes = np.zeros_like(groups) if batches is None else batches.codes.astype(int)
    by_batch = cross_table(groups[groups >= 0], codes[groups >= 0], (len(names), codes.max() + 1))
    parents = flags.doublet_parents(sums, depth)
    report = pd.DataFrame(
        {
            "n_cells": sums.n_cells[:, 0],
            "stability": fitted.types.stability(level.nodes),
            "agreement": by_type["agreement"].mean().reindex(range(len(names))).to_numpy(),
            "nearest_type": [names[k] for k in nearest],
            "separation": connectivity.separation(bridges),
            "bridge_density": bridges,
            "parting_genes": sums.genes_above(sums.take(nearest), genes),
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
    if points.is_panel:  # a type's depth then says how many of its genes are on the panel
        report = report.assign(agreement=np.nan, low_quality=False)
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
    reader.require_model_genes("`get_consensus`")
    level = fitted.types.default
    rows = connectivity.sample_rows(reader, labels.types_of(fitted, reader, level))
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
    of_leaves = zip(types.categories.tolist(), types.default.of_leaf.tolist(), strict=True)
    name_of = {category: types.names[k] for category, k in of_leaves if k != NO_TYPE}
    for sides in fitted.progress.merge_sides or [[[], []]] * len(scores):
        names = [list(dict.fromkeys(name_of[k] for k in side if k in name_of)) for side in sides]
        joins.append(" | ".join(map(_listed, names)) if all(names) and names[0] != names[1] else "")
    return pd.DataFrame({"score": scores, "merged": merged, "joins": joins}, n_left)


def _listed(names: list[str]) -> str:
    n_more = len(names) - N_NAMES_LISTED
    listed = "+".join(names[:N_NAMES_LISTED])
    return f"{listed} and {n_more} more" if n_more > 0 else listed
