"""Looks again inside one type, at the user's request."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from scvi_cplmix._config import MIN_CELLS, MIN_TYPE_SIZE, whole_number
from scvi_cplmix._discovery import evidence, local
from scvi_cplmix._discovery.local import Look
from scvi_cplmix._discovery.partition import Partition, propose
from scvi_cplmix._features.dense import dense
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import planting
from scvi_cplmix._messages import InputError, examples, logger, warn
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy import growth
from scvi_cplmix._taxonomy.catalogue import Catalogue
from scvi_cplmix._taxonomy.profiles import Profiles
from scvi_cplmix._taxonomy.routing import Division, division_features
from scvi_cplmix._taxonomy.summaries import Summaries

MAX_CELLS = 10_000
SUPPORTED = 0.7
"""The stability above which the arms bear a new type out."""


def split(
    fitted: Fitted, reader: CellReader, name: object, n_types: int | None
) -> tuple[Fitted, pd.DataFrame]:
    """The model with a type divided, and a table of the parts. An unsupported split is not made."""
    place = fitted.types.position(name)
    reader.require_model_genes("`split_type`")
    n_types = None if n_types is None else whole_number("n_types", n_types, 2)
    room = fitted.settings.max_types - len(fitted.types.names) + 1
    if room < (n_types or 2):
        raise InputError(
            f"Splitting {name!r} would pass the model's `max_types` of "
            f"{fitted.settings.max_types}. Merge or drop other types first, or train with more."
        )
    sample, n_cells = _cells_of(fitted, reader, fitted.types.default.of_leaf == place)
    needed = max(MIN_CELLS, MIN_TYPE_SIZE * (n_types or 2))
    if len(sample.rows) < needed:
        raise InputError(
            f"Type {name!r} is too small to split: it has {len(sample.rows)} cells, and needs "
            f"{needed}."
        )
    with seeded(fitted.settings.seed):
        look, parts = _proposal(fitted, sample, n_types, room)
        edited = _with_parts(fitted, reader, sample, place, look, parts, n_cells)
    table = _table(edited.types, len(fitted.types.names) - 1)
    if len(table) < 2 or (n_types is None and table["supported"].sum() < 2):
        warn(
            f"The arms agree on no split of {name!r}: it has no two parts with a stability of "
            f"{SUPPORTED}. The type stays whole. To split it anyway, pass `n_types`."
        )
        return fitted, table.assign(supported=False)
    given = fitted.types.tree.given
    if lost := [given[node] for node in given if node not in edited.types.tree.nodes]:
        warn(f"The parts of {name!r} replace the groups that you had named {examples(lost)}.")
    logger.info(
        f"Split {name!r} into {len(table)} types, of which the arms support "
        f"{table['supported'].sum()}."
    )
    return edited, table


def _table(types: Catalogue, n_earlier: int) -> pd.DataFrame:
    """Of the types after the first `n_earlier`."""
    level = types.default
    stability = types.stability(level.nodes)
    columns = {
        "n_cells": level.sums(types.summaries.sizes).numpy(),
        "stability": stability,
        "supported": stability >= SUPPORTED,
    }
    return pd.DataFrame(columns, pd.Index(level.names, name="type"))[n_earlier:]


def _cells_of(fitted: Fitted, reader: CellReader, inside: Tensor) -> tuple[Sample, int]:
    """A sample of the distinct cells in some leaves, and the number of all of them."""
    chunks = reader.chunks(np.arange(reader.dataset.n_cells))
    rows = np.concatenate([rows[inside[fitted.leaves(cells)].numpy()] for rows, cells, _ in chunks])
    chosen = np.random.default_rng(0).permutation(
        np.intersect1d(rows, reader.dataset.distinct_rows)
    )
    return reader.sample(np.sort(chosen[:MAX_CELLS])), len(rows)


def _proposal(
    fitted: Fitted, sample: Sample, n_types: int | None, room: int
) -> tuple[Look, Partition]:
    """If the arms would leave the cells whole, their best two parts."""
    cells = sample.cells
    expression = fitted.network.rna.corrected_expression(dense(sample.counts), cells.effects)
    look = local.look_again(sample.counts, expression, cells.type_features, evidence.N_FOLDS)
    parts = propose(look.views, fitted.type_rule, n_types, room)
    if len(parts.names) == 1:
        parts = propose(look.views, fitted.type_rule, 2)
    return look, parts


def _with_parts(
    fitted: Fitted,
    reader: CellReader,
    sample: Sample,
    place: int,
    look: Look,
    parts: Partition,
    n_cells: int,
) -> Fitted:
    """The leaves of the type at `place` give way to those of its parts, after all others."""
    types = fitted.types
    is_kept = types.default.of_leaf != place
    n_kept = int(is_kept.sum())
    network = deepcopy(fitted.network)
    network.rna.local_axes = torch.cat([network.rna.local_axes, look.axes], 1)
    cells = sample.cells._replace(local=torch.cat([sample.cells.local, look.positions], 1))
    features = division_features(cells)
    division, origins = Division.fit(
        features, torch.from_numpy(parts.leaves), torch.tensor([n_kept]), n_kept
    )
    leaves = division.logits(features).argmax(1)
    first_cells = np.unique(parts.leaves, return_index=True)[1]
    part_of_leaf = torch.from_numpy(parts.types[first_cells])[origins]
    order, rank = planting.by_size(part_of_leaf, leaves.bincount())
    if not rank.any():
        return fitted
    leaves = order.argsort()[leaves]
    division.targets = n_kept + order.argsort()
    numbers = (is_kept.cumsum(0) - 1).where(is_kept, n_kept)
    routing = types.routing.renumbered(numbers)
    routing.divisions.append(division)

    before = types.categories[fitted.leaves(sample.cells)]
    categories = torch.stack([before[leaves == k].mode().values for k in range(len(order))])
    summaries = Summaries.of(network.rna, network.mixture, cells, sample.counts, leaves, categories)
    summaries.sizes = (summaries.sizes * (n_cells / len(leaves))).round().long()

    wanted = (f"{types.names[place]}_{k}" for k in range(rank.max() + 1))
    labels = growth.unused(wanted, types.tree.names.values())
    new = planting.Leaves(rank, origins[order].numpy(), summaries.sizes, summaries.centres)
    saplings, distances = planting.saplings(parts, new, types.tree.next_type_number, labels)
    tree = growth.with_parts(types.tree, types.default.nodes[place], saplings, distances)
    tree = planting.with_stability(tree, parts, look.views.features, n_kept + leaves, types.tree)
    new_profiles = Profiles.of_rows(reader.dataset, sample.rows, cells, n_kept + leaves)
    profiles = types.profiles.of_leaves(is_kept, numbers)
    profiles = profiles.followed_by(types.profiles.in_own_genes(new_profiles))
    catalogue = Catalogue(
        tree,
        torch.cat([types.categories[is_kept], categories]),
        types.summaries.take(is_kept).followed_by(summaries),
        routing,
        profiles,
    )
    return replace(fitted, network=network, catalogue=catalogue)
