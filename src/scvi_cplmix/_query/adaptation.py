"""Adds a query's new types and batches to a reference."""

from copy import deepcopy
from dataclasses import replace
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._config import MAX_COVARIATE_COLUMNS
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._query.reading import shared_genes
from scvi_cplmix._taxonomy import growth
from scvi_cplmix._taxonomy.profiles import Profiles
from scvi_cplmix._taxonomy.routing import Division
from scvi_cplmix._taxonomy.summaries import Summaries


def offshoot(fitted: Fitted, query: Dataset) -> Fitted:
    """The model under an id for this query, so that it is not saved over its reference."""
    _ = fitted.types
    if fitted.progress.model_id.endswith(mark := query.digest[:8]):
        return fitted
    return replace(fitted, progress=replace(fitted.progress, model_id=uuid4().hex + mark))


def enrolled(fitted: Fitted, reader: CellReader | None) -> Fitted:
    """Formats 1 and 2 kept no roll of their cells. Given a `reader` of those, it is made up."""
    if reader is None or len(fitted.network.rna.roll.marks):
        return fitted
    fitted = deepcopy(fitted)
    fitted.reader(reader.dataset).enrol(era=0)
    return fitted


def with_types(
    fitted: Fitted,
    reader: CellReader,
    sample: Sample,
    is_member: Tensor,
    weight: Tensor,
    bias: Tensor,
    era: int,
) -> Fitted:
    """With a leaf for each column of `is_member`, which takes the cells beyond its border."""
    types, rna = fitted.types, fitted.network.rna
    n_features = len(rna.scale) + rna.local_axes.shape[1]
    rna.local_axes = torch.cat([rna.local_axes, weight], 1)
    before = fitted.leaves(sample.cells)
    tree, parents, divisions = types.tree, [], list(types.routing.divisions)
    for k, inside in enumerate(is_member.T):
        parents.append(int(before[inside].mode().values))
        tree = growth.with_new_class(tree, parents[-1])
        reading = torch.zeros(n_features + k + 1, 2)
        reading[-1, 1] = 1
        offsets = torch.tensor([0, bias[k]])
        for source in before[inside].unique():
            targets = torch.tensor([source, types.n_leaves + k])
            divisions.append(Division(source[None], targets, reading, offsets, era))

    places = is_member.any(1).nonzero()[:, 0]
    new, leaves = sample.take(places.numpy()), is_member[places].long().argmax(1)
    categories = types.categories[parents]
    summaries = Summaries.of(
        rna, fitted.mixture, new.cells, new.counts, leaves, categories, reader.missing
    )
    scale = len(reader.dataset.distinct_rows) / len(sample.rows)
    summaries.sizes = (summaries.sizes * scale).round().long()
    catalogue = replace(
        types,
        tree=tree,
        categories=torch.cat([types.categories, categories]),
        summaries=types.summaries.followed_by(summaries),
        routing=replace(types.routing, divisions=divisions),
        profiles=types.profiles.followed_by(
            _profiles(fitted, reader, new, types.n_leaves + leaves)
        ),
    )
    return replace(fitted, catalogue=catalogue)


def _profiles(fitted: Fitted, reader: CellReader, new: Sample, leaves: Tensor) -> Profiles:
    """Of the new types, in the reference's genes."""
    known, shared = fitted.types.profiles, shared_genes(fitted, reader)
    own = Profiles.of(known.genes.take(shared.known), [shared.counts(new.rows)], new.cells, leaves)
    columns = np.full(len(shared.columns), -1)
    columns[shared.known] = np.arange(len(shared.known))
    return known.in_own_genes(own, columns)


def with_batches(fitted: Fitted, reader: CellReader) -> Fitted:
    """With the shift of each new batch, so that a few of its cells map as all of them did."""
    covariates, layout = fitted.schema.covariates, reader.layout
    key, batches = covariates.batch_key, layout.batches
    if key is None or batches is None:
        return fitted
    names = [name for name in batches.categories if name not in covariates.levels[key]]
    if not names or len(covariates.kept) + len(names) > MAX_COVARIATE_COLUMNS:
        return fitted
    first_cells = [np.argmax(batches == name) for name in names]
    covariates = replace(
        covariates, levels=covariates.levels | {key: covariates.levels[key] + names}
    )
    rna = fitted.network.rna
    rna.covariates = covariates
    rna.projection.add_levels(covariates.blocks[0].stop - len(names), len(names))
    rna.correction = rna.correction.with_levels(
        covariates, reader.unseen_shifts[layout.design.unseen[first_cells]]
    )
    for key, companion in fitted.companions.items():
        features, moves = companion.features, torch.zeros(len(names), companion.features.n_features)
        if (measured := layout.modalities.get(key)) is not None:
            rows = np.flatnonzero(measured.present)
            shifts = features.cells(measured.values[rows], layout.design.take(rows))[1]
            moves = shifts[layout.design.unseen[first_cells].clip(max=len(shifts) - 1)]
        features.correction = features.correction.with_levels(covariates, moves)
    return replace(fitted, schema=replace(fitted.schema, covariates=covariates))
