"""Before the first step: the features, each arm's own evidence, and what the arms agree on."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS, MIN_TYPE_SIZE, Settings, TypeRule
from scvi_cplmix._data.known_labels import read_labels
from scvi_cplmix._discovery import evidence, partition
from scvi_cplmix._discovery.anchoring import anchor
from scvi_cplmix._discovery.gaps import lifted
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._discovery.partition import Partition, Revision, Views
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.modality import Modality
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.count_model import CountModel
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import codes, thinning
from scvi_cplmix._fitting.companions import OtherModality
from scvi_cplmix._fitting.offsets import fit_offsets
from scvi_cplmix._messages import InputError, examples, warn
from scvi_cplmix._train import counts as learning
from scvi_cplmix._train.counts import Lessons


def known_labels(fitted: Fitted, reader: CellReader) -> pd.Categorical | None:
    """The user's labels of all cells, if there are any."""
    key = fitted.schema.labels_key
    if key is None:
        return None
    return read_labels(reader.dataset.source, key, fitted.schema.unlabeled_category)


def read(reader: CellReader, rows: np.ndarray) -> Sample:
    """Cells in features that are already fitted."""
    sample = reader.sample(rows)
    _require_enough(len(sample.rows), None)
    return sample


class Start(NamedTuple):
    """The training cells, as the arms see them after each has learned the counts."""

    sample: Sample
    unseen: np.ndarray
    """Arms by cells: a mask of those that each arm goes without."""
    own_parts: Tensor | None
    """What each arm's own code adds to the type features, which are the arms' mean."""


def fit_features(
    reader: CellReader,
    rows: np.ndarray,
    further_rows: np.ndarray,
    settings: Settings,
    labels: pd.Categorical | None = None,
    show_progress: bool = False,
) -> Start:
    """Fit the reader's modality to the cells in `rows`. The arms also learn from further ones."""
    rna, model = reader.rna, reader.rna.projection
    rows, stored = reader.sparse_counts(rows)
    _require_enough(len(rows), settings.n_types)
    has_labels = labels is not None and labels[rows].notna().any()
    labels = labels[rows].remove_unused_categories() if has_labels else None  # type: ignore[index]
    counts, design = dense(stored, reader.device), reader.layout.design.known[rows]
    unseen, own_codes = evidence.left_out(len(rows), settings.n_arms), None
    if isinstance(model, CountModel):
        learning.initialise(model, counts)
        n_steps = settings.recipe.n_count_steps
        n_steps = learning.usual_steps(len(rows)) if n_steps is None else n_steps
        lessons = _blocks(Lessons(stored, unseen), reader, further_rows, n_steps)
        learning.learn(model, lessons, n_steps, reader.device, show_progress)
        z = codes.align(model, counts)
        thinning.fit_deepening(model, stored, z)
        z = model.deepened(z, counts.sum(1, keepdim=True).cpu())
        fit_offsets(model, z, counts, design, rna.covariates)
        own_codes = model.codes(z)
        features = own_codes.mean(0)
    else:
        model.fit_genes(counts)
        features = rna.uncorrected(counts)
    _tell_of_lone_batches(rna, rna.correction.fit(features, design))
    if reader.is_smoothed:
        return Start(Sample(rows, stored, reader.collect(rows)[1], labels), unseen, None)
    sample = Sample(rows, stored, rna.cells(counts, features, design), labels)
    return Start(sample, unseen, None if own_codes is None else own_codes - features)


def _blocks(
    sample: Lessons, reader: CellReader, rows: np.ndarray, n_steps: int
) -> Iterator[Lessons]:
    """The sample and the further `rows` in a random order, a block at a time and without end.

    The sample is topped up to one block. Only a block is in memory, however long the run is.
    """
    size = min(n_steps, learning.MAX_STEPS) * learning.BATCH_SIZE
    n_wanted = max(size - (~sample.unseen).sum(1).min(), 0)
    topping, rest = np.split(np.random.default_rng(0).permutation(rows), [n_wanted])
    while True:
        counts = reader.sparse_counts(np.sort(topping))[1]
        unseen = np.pad(sample.unseen, ((0, 0), (0, counts.shape[0])))
        yield Lessons(sparse.vstack([sample.counts, counts], format="csr"), unseen)
        for first in range(0, len(rest), size):
            counts = reader.sparse_counts(np.sort(rest[first : first + size]))[1]
            yield Lessons(counts, np.zeros((len(unseen), counts.shape[0]), bool))


def _tell_of_lone_batches(rna: Modality, is_alone: np.ndarray) -> None:
    if is_alone.any():
        levels = [level for levels in rna.covariates.levels.values() for level in levels]
        warn(
            f"Batches {examples(levels[k] for k in np.flatnonzero(is_alone))} share too few "
            "populations with the others to tell a batch effect from biology, so they were not "
            "moved."
        )


def neighbours(reader: CellReader, features: Tensor) -> Tensor:
    """The cells among which each arm picks a cell's nearest."""
    points = features if reader.is_smoothed else lifted(features)
    return nearest_neighbours(points.to(reader.device), evidence.N_CANDIDATES)


def views(
    reader: CellReader, begun: Start, candidates: Tensor, beside: Sequence[Tensor] = ()
) -> Views:
    """Each arm's own cells and codes, with any features `beside` them."""
    sample, unseen, own_parts = begun
    codes = sample.cells.type_features
    features = torch.cat([codes, *beside], 1)
    covariates = reader.rna.covariates
    n_levels = len(covariates.kept) - len(covariates.moments)
    levels = np.flatnonzero(covariates.kept[:n_levels])
    conditions = reader.layout.design.known[sample.rows][:, levels] if len(levels) else None
    if own_parts is None:
        return Views(features, [codes] * len(unseen), unseen, candidates, conditions=conditions)
    of_arms = [lifted(torch.cat([codes + own, *beside], 1)) for own in own_parts]
    uncorrected = None
    if covariates.levels:
        uncorrected = lifted(torch.cat([codes + sample.cells.effects, *beside], 1))
    return Views(features, of_arms, unseen, candidates, sample.counts, uncorrected, conditions)


def find_partition(
    reader: CellReader,
    begun: Start,
    candidates: Tensor,
    settings: Settings,
    rule: TypeRule,
    others: Sequence[OtherModality] = (),
    by_islands: Revision | None = None,
) -> Partition:
    """What the arms agree on, revised by other modalities, and then by islands or known labels."""
    sample = begun.sample
    earning = [other for other in others if other.shared.shape[1]]
    features = torch.cat(
        [sample.cells.type_features, *(beside := [other.shared for other in earning])], 1
    )
    if earning:
        candidates = neighbours(reader, features)
    revisions: list[Revision] = [
        partial(other.divide, settings) for other in earning if settings.n_types is None
    ]
    if by_islands is not None:
        revisions.append(by_islands)
    if sample.labels is not None:
        given = sample.labels.codes.astype(int)
        batches = reader.layout.design.take(sample.rows).groups(reader.rna.covariates.blocks)
        revisions.append(
            partial(
                anchor, given=given, batches=batches, features=features, neighbours=candidates.cpu()
            )
        )
    found = partition.propose(
        views(reader, begun, candidates, beside),
        rule,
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
