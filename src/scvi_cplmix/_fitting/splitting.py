"""Looks again inside one type, at the user's request."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS, MIN_TYPE_SIZE, whole_number
from scvi_cplmix._discovery import evidence, partition
from scvi_cplmix._discovery.local import balanced, local_axes
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting.start import SPARE_CLUSTERS
from scvi_cplmix._messages import InputError, logger, warn
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy.catalogue import Catalogue, distinct
from scvi_cplmix._taxonomy.routing import Division, division_features
from scvi_cplmix._taxonomy.summaries import Summaries

MAX_CELLS = 10_000
SUPPORTED = 0.7
"""The stability above which the arms bear a new type out."""


def split(
    fitted: Fitted, reader: CellReader, name: object, n_types: int | None
) -> tuple[Fitted, pd.DataFrame]:
    """The model with a type divided, and a table of the parts. An unsupported split is not made."""
    inside = fitted.types.leaves_of(name)
    n_types = None if n_types is None else whole_number("n_types", n_types, 2)
    sample, n_cells = _cells_of(fitted, reader, inside)
    needed = max(MIN_CELLS, MIN_TYPE_SIZE * (n_types or 2))
    if len(sample.rows) < needed:
        raise InputError(
            f"Type {name!r} is too small to split: it has {len(sample.rows)} cells, and needs "
            f"{needed}."
        )
    with seeded(fitted.settings.seed):
        axes, local, parts = _look_again(fitted, sample, n_types)
        edited = _with_parts(fitted, sample, inside, str(name), axes, local, parts, n_cells)
    types, n_kept = edited.types, int((~inside).sum())
    new = types.default.of_leaf[n_kept:].unique()
    stability = types.default.means(types.stability, types.summaries.sizes)[new, 1].numpy()
    table = pd.DataFrame(
        {
            "n_cells": types.default.sums(types.summaries.sizes)[new].numpy(),
            "stability": stability,
            "supported": stability >= SUPPORTED,
        },
        pd.Index([types.names[k] for k in new], name="type"),
    )
    if n_types is None and (len(table) < 2 or stability.mean() < SUPPORTED):
        warn(
            f"The arms agree on no split of {name!r}: the best has a stability of "
            f"{stability.mean():.2f}. The type stays whole. To split it anyway, pass `n_types`."
        )
        return fitted, table
    logger.info(
        f"Split {name!r} into {len(table)} types, with a stability of {stability.mean():.2f}."
    )
    return edited, table


def _cells_of(fitted: Fitted, reader: CellReader, inside: Tensor) -> tuple[Sample, int]:
    """A sample of the distinct cells in some leaves, and the number of all of them."""
    chunks = reader.chunks(np.arange(reader.dataset.n_cells))
    rows = np.concatenate([rows[inside[fitted.leaves(cells)].numpy()] for rows, cells, _ in chunks])
    chosen = np.random.default_rng(0).permutation(
        np.intersect1d(rows, reader.dataset.distinct_rows)
    )
    return reader.sample(np.sort(chosen[:MAX_CELLS])), len(rows)


def _look_again(
    fitted: Fitted, sample: Sample, n_types: int | None
) -> tuple[Tensor, Tensor, Partition]:
    """New axes, the cells' positions on them, and the parts that the arms find."""
    rna, counts, cells = fitted.network.rna, sample.counts, sample.cells
    expression = rna.corrected_expression(dense(counts), cells.effects)
    axes = local_axes(counts, expression)
    local = expression @ axes
    features = balanced(cells.type_features, local)
    unseen, views = evidence.left_out(cells.n_cells, evidence.N_FOLDS), []
    for is_unseen, is_left_out in zip(
        unseen, evidence.left_out(counts.shape[1], evidence.N_FOLDS), strict=True
    ):
        seen, read = np.flatnonzero(~is_unseen), np.flatnonzero(~is_left_out)
        own_axes = local_axes(counts[seen][:, read], expression[seen][:, read])
        views.append(balanced(cells.type_features, expression[:, read] @ own_axes))
    candidates = nearest_neighbours(features, evidence.N_CANDIDATES)
    rule = fitted.type_rule
    arms = evidence.gather(
        views, unseen, candidates, rule, counts, None, round(SPARE_CLUSTERS * (n_types or 2))
    )
    most = fitted.settings.max_types
    parts = partition.decide(arms, features, rule, n_types, most)
    if len(parts.names) == 1:
        parts = partition.decide(arms, features, rule, 2, most)
    return axes, local, parts


def _with_parts(
    fitted: Fitted,
    sample: Sample,
    inside: Tensor,
    name: str,
    axes: Tensor,
    local: Tensor,
    parts: Partition,
    n_cells: int,
) -> Fitted:
    """The type's leaves give way to those of its parts, at the end of the catalogue."""
    types, network, n_kept = fitted.types, deepcopy(fitted.network), int((~inside).sum())
    network.rna.local_axes = torch.cat([network.rna.local_axes, axes], 1)
    cells = sample.cells._replace(local=torch.cat([sample.cells.local, local], 1))
    features, before = division_features(cells), fitted.leaves(sample.cells)
    division, origins = Division.fit(
        features, torch.from_numpy(parts.leaves), torch.tensor([n_kept]), n_kept
    )
    leaves = division.logits(features).argmax(1)
    parents = torch.stack([before[leaves == k].mode().values for k in range(len(origins))])
    part = torch.from_numpy(parts.types[np.unique(parts.leaves, return_index=True)[1]])[origins]
    rank = part[leaves].bincount().argsort(descending=True, stable=True).argsort()[part].tolist()

    routing = types.routing.renumbered(((~inside).cumsum(0) - 1).where(~inside, n_kept))
    routing.divisions.append(division)
    kept = (~inside).nonzero()[:, 0]
    grown = types.take(torch.cat([kept, parents]), routing)
    summaries = Summaries.of(
        network.rna, network.mixture, cells, sample.counts, leaves, types.categories[parents]
    )
    summaries.sizes = (summaries.sizes * (n_cells / len(leaves))).round().long()
    names = distinct(
        [*dict.fromkeys(types.leaf_names), *(f"{name}_{k}" for k in range(max(rank) + 1))]
    )[-max(rank) - 1 :]
    own_id = types.ids[int(inside.nonzero()[0])]
    grown.stability[n_kept:, 1:] = torch.from_numpy(parts.stability[origins.numpy(), 1:])
    _place_in_tree(
        grown, types, inside, torch.from_numpy(np.exp(-parts.scores)).float()[origins][:, origins]
    )
    catalogue = replace(
        grown,
        leaf_names=grown.leaf_names[:n_kept] + [names[k] for k in rank],
        ids=grown.ids[:n_kept] + [max(types.ids) + k if k else own_id for k in rank],
        summaries=types.summaries.take(kept).followed_by(summaries),
    )
    return replace(fitted, network=network, catalogue=catalogue)


def _place_in_tree(grown: Catalogue, types: Catalogue, inside: Tensor, among: Tensor) -> None:
    """The new leaves hang where the type hung, and join each other before any other."""
    weights = types.summaries.sizes[inside].clamp_min(1).float()
    outward, n_kept = (
        weights @ types.distances[inside][:, ~inside] / weights.sum(),
        int((~inside).sum()),
    )
    grown.distances[n_kept:, :n_kept], grown.distances[:n_kept, n_kept:] = outward, outward[:, None]
    ceiling = 0.99 * min([*outward.tolist(), types.coarse_height])
    grown.distances[n_kept:, n_kept:] = among * min(ceiling / float(among.max()), 1)
