"""Before the first step: the features, each arm's own evidence, and what the arms agree on."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS, MIN_TYPE_SIZE, Settings
from scvi_cplmix._data.known_labels import read_labels
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.projection import MIN_COMPONENTS
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples, warn
from scvi_cplmix._partition import branches, evidence, merging, partition
from scvi_cplmix._partition.anchoring import anchor
from scvi_cplmix._partition.evidence import Evidence
from scvi_cplmix._partition.neighbours import nearest_neighbours
from scvi_cplmix._partition.partition import Partition, Revision
from scvi_cplmix._train.companions import OtherModality

SPARE_CLUSTERS = 1.5


def known_labels(fitted: Fitted, reader: CellReader) -> pd.Categorical | None:
    """The user's labels of all cells, if a first run is to use them."""
    key = fitted.schema.labels_key
    if key is None or fitted.catalogue is not None:
        return None
    return read_labels(reader.dataset.source, key, fitted.schema.unlabeled_category)


def read(reader: CellReader, rows: np.ndarray) -> Sample:
    """Cells in features that are already fitted."""
    sample = reader.sample(rows)
    _require_enough(len(sample.rows), None)
    return sample


def fit_features(
    reader: CellReader, rows: np.ndarray, settings: Settings, labels: pd.Categorical | None = None
) -> Sample:
    """Fit the reader's modality to the cells in `rows`."""
    rna, (rows, stored) = reader.rna, reader.sparse_counts(rows)
    _require_enough(len(rows), settings.n_types)
    labels = (
        None
        if labels is None or labels[rows].isna().all()
        else labels[rows].remove_unused_categories()
    )
    counts, design = dense(stored, reader.device), reader.layout.design.known[rows]
    projected, is_alone = rna.fit(counts, design)
    if is_alone.any():
        levels = [level for levels in rna.covariates.levels.values() for level in levels]
        warn(
            f"Batches {examples(levels[k] for k in np.flatnonzero(is_alone))} share too few "
            "populations with the others to tell a batch effect from biology, so they were not "
            "moved."
        )
    if reader.is_smoothed:
        return Sample(rows, stored, reader.collect(rows)[1], labels)
    cells = rna.cells(counts, projected, design)
    # The count scores tell types apart, so they are of no use with one.
    if settings.recipe.guided and settings.n_types != 1:
        leading = cells.type_features[:, :MIN_COMPONENTS].to(reader.device)
        clusters = branches.small_clusters(rna, stored, cells, nearest_neighbours(leading))
        cells = rna.fit_scores(counts, projected, design, torch.from_numpy(clusters))
    return Sample(rows, stored, cells, labels)


def arms_evidence(
    reader: CellReader,
    sample: Sample,
    unseen: np.ndarray,
    candidates: Tensor,
    n_types: int | None,
    beside: Sequence[Tensor] = (),
) -> list[Evidence]:
    """What each arm finds in its own cells and genes, and in any features `beside` them."""
    cells, at_least = sample.cells, math.ceil(SPARE_CLUSTERS * (n_types or 0))
    if reader.is_smoothed:
        return evidence.gather(
            [cells.type_features] * len(unseen), unseen, candidates, None, None, at_least
        )
    genes = [
        torch.from_numpy(np.flatnonzero(mask))
        for mask in evidence.left_out(sample.counts.shape[1], len(unseen))
    ]
    rna, counts = reader.rna, dense(sample.counts, reader.device)
    uncorrected = rna.uncorrected(counts) * rna.scale if rna.covariates.levels else None
    views = (
        torch.cat([view, *beside], 1)
        for view in rna.without_genes(counts, cells.type_features, uncorrected, genes)
    )
    uncorrected = None if uncorrected is None else torch.cat([uncorrected, *beside], 1)
    return evidence.gather(views, unseen, candidates, sample.counts, uncorrected, at_least)


def find_partition(
    reader: CellReader,
    sample: Sample,
    candidates: Tensor,
    settings: Settings,
    others: Sequence[OtherModality] = (),
) -> Partition:
    """What the arms agree on, revised by other modalities and then by the user's labels."""
    unseen, earning = (
        evidence.left_out(len(sample.rows), settings.n_arms),
        [other for other in others if other.shared.shape[1]],
    )
    features = torch.cat(
        [sample.cells.type_features, *(beside := [other.shared for other in earning])], 1
    )
    if earning:
        candidates = nearest_neighbours(features.to(reader.device), evidence.N_CANDIDATES)
    arms = arms_evidence(reader, sample, unseen, candidates, settings.n_types, beside)
    revisions: list[Revision] = [
        partial(other.divide, settings) for other in earning if settings.n_types is None
    ]
    if sample.labels is not None:
        given = sample.labels.codes.astype(int)
        revisions.append(
            partial(anchor, given=given, features=features, neighbours=candidates.cpu())
        )
    found = partition.decide(
        arms,
        features,
        merging.RULE,
        settings.n_types,
        settings.max_types,
        domains=reader.is_smoothed,
        revisions=revisions,
    )
    if sample.labels is not None:
        found.names[: len(sample.labels.categories)], found.pinned = sample.labels.categories, given
    return found


def _require_enough(n_cells: int, n_types: int | None) -> None:
    if n_cells < max(MIN_CELLS, MIN_TYPE_SIZE * (n_types or 0)):
        raise InputError(
            f"Only {n_cells} distinct cells with counts in the chosen genes are left to train on. "
            f"The model needs {MIN_CELLS}, and {MIN_TYPE_SIZE} for each type that it is asked for. "
            "Set it up with more cells or genes, or ask for fewer types."
        )
