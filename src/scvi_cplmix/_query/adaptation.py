"""Trains a reference on new cells: learns their batches and adds their new types.

Nothing that the reference has learned is changed, so its own cells keep their labels.
"""

from copy import deepcopy
from dataclasses import replace
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._config import MAX_COVARIATE_COLUMNS, MIN_TYPE_SIZE
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import examples, logger
from scvi_cplmix._query import unknown
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy import growth
from scvi_cplmix._taxonomy.levels import NO_TYPE
from scvi_cplmix._taxonomy.routing import Division
from scvi_cplmix._taxonomy.summaries import Summaries

BORDER = 0.6
"""How far along the way from a known leaf to a new type a cell must be, to change over."""
SHARPNESS = 20.0


def offshoot(fitted: Fitted) -> Fitted:
    """The same trained model under another id, so that neither is saved over the other."""
    _ = fitted.types
    return replace(fitted, progress=replace(fitted.progress, model_id=uuid4().hex))


@seeded(0)
def adapt(reference: Fitted, reader: CellReader) -> Fitted:
    """The reference, with what the reader's cells add to it."""
    fitted = offshoot(replace(reference, network=deepcopy(reference.network)))
    sample, expression = unknown.sample(reader)
    candidates = unknown.find(reference, reader, sample, expression)
    counts, cells = sample.counts, sample.cells
    groups, before = candidates.of(cells, expression), reference.leaves(cells)
    groups[reference.types.default.of_leaf[before] == NO_TYPE] = NO_TYPE
    for group in groups[groups != NO_TYPE].unique():
        if (members := groups == group).sum() >= MIN_TYPE_SIZE:
            rna, inside = fitted.network.rna, cells.take(members)
            sources = fitted.leaves(inside._replace(local=expression[members] @ rna.local_axes))
            fitted = _with_type(fitted, expression[members], sources)
            inside = inside._replace(local=expression[members] @ rna.local_axes)
            new = Summaries.of(
                rna,
                fitted.mixture,
                inside,
                counts[members.numpy()],
                torch.zeros_like(before[members]),
                fitted.types.categories[-1:],
                reader.missing,
            )
            summaries = fitted.types.summaries.followed_by(new)
            fitted = replace(fitted, catalogue=replace(fitted.types, summaries=summaries))
    added = fitted.types.names[len(reference.types.names) :]
    logger.info(
        "These are not the cells that the model was trained on, so its types stay as they are. "
        + (
            f"Added {len(added)} that it lacked: {examples(added, 8)}."
            if added
            else "There is no new one."
        )
    )
    return _with_batches(fitted, reader)


def _with_type(fitted: Fitted, expression: Tensor, sources: Tensor) -> Fitted:
    """With a new leaf, and a way to it from each leaf that its cells fall in now."""
    types, rna, mean = fitted.types, fitted.network.rna, expression.mean(0)
    new = types.n_leaves
    parent = int(sources.mode().values)
    routing = replace(types.routing, divisions=list(types.routing.divisions))
    is_clear = expression.var(0) * 9 / len(expression)
    for source in sources.unique():
        known = types.summaries.expression[source]
        step = (mean - known) * ((mean - known).square() > is_clear)
        axis = step / step.square().sum().clamp_min(1e-9)
        rna.local_axes = torch.cat([rna.local_axes, axis[:, None]], 1)
        weight = torch.zeros(len(rna.scale) + rna.local_axes.shape[1], 2)
        weight[-1, 1], bias = (
            SHARPNESS,
            torch.stack([torch.zeros(()), -SHARPNESS * (known @ axis + BORDER)]),
        )
        routing.divisions.append(Division(source[None], torch.tensor([source, new]), weight, bias))
    tree = growth.with_new_class(types.tree, parent)
    categories = torch.cat([types.categories, types.categories[[parent]]])
    grown = replace(types, tree=tree, categories=categories, routing=routing)
    return replace(fitted, catalogue=grown)


def _with_batches(fitted: Fitted, reader: CellReader) -> Fitted:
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
