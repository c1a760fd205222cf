"""Writes the catalogue of a mixture's types."""

from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._discovery.consensus import cosine_distances
from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import calibration, planting
from scvi_cplmix._fitting.calibration import Trial
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy import growth
from scvi_cplmix._taxonomy.catalogue import Catalogue
from scvi_cplmix._taxonomy.profiles import Profiles
from scvi_cplmix._taxonomy.routing import UNUSED, Division, Routing, division_features
from scvi_cplmix._taxonomy.summaries import Summaries
from scvi_cplmix._taxonomy.tree import Tree

# scanpy cannot rank the genes of a group of one cell.
MIN_CELLS = 2
MAX_COUNTED = 50_000
CLASS_COSINE_DISTANCE = 0.7
"""The height of the classes, among types that no consensus relates."""


@seeded(0)
def catalogued(
    fitted: Fitted, sample: Sample, trial: Trial | None, reader: CellReader | None
) -> Fitted:
    """The model with a catalogue of its types as they stand, which makes it usable.

    Training that goes on has no `trial`, and keeps the types' ids, names and leaves.
    """
    if trial is not None:
        return replace(fitted, catalogue=_of_partition(fitted, sample, trial, reader))
    if _has_settled(fitted):
        return replace(fitted, catalogue=_refreshed(fitted, sample, reader))
    return replace(fitted, catalogue=_of_categories(fitted, sample, reader))


def _has_settled(fitted: Fitted) -> bool:
    """Unguided arms may take up and give up categories, until the user builds on the tree."""
    types = fitted.catalogue
    if types is None:
        return False
    tree = types.tree
    is_edited = any(node not in tree.leaves for node in tree.given)
    return bool(fitted.settings.recipe.guided or types.routing.divisions or is_edited)


def _of_partition(
    fitted: Fitted, sample: Sample, trial: Trial, reader: CellReader | None
) -> Catalogue:
    partition = trial.partition
    probabilities = fitted.of_categories(sample.cells).clamp_min(1e-30)
    must_fill = bool(fitted.settings.n_types or any(partition.names))
    routing = _to_categories(probabilities, must_fill)
    routing, categories, origins = _with_leaves(routing, partition, probabilities, sample)
    routing = calibration.calibrated(routing, fitted.mixture, trial)
    leaves = routing.leaves(probabilities, sample.cells)
    summaries = _summaries(fitted, sample, routing, leaves, categories, reader)

    order, types = planting.by_size(categories, summaries.sizes)
    categories = categories[order]
    summaries = summaries.take(order)
    names = [partition.names[k] for k in categories.unique_consecutive()]
    labels = growth.unused(map(str, range(len(names))), filter(None, names))
    kept = planting.Leaves(types, origins[order.numpy()], summaries.sizes, summaries.centres)
    saplings, distances = planting.saplings(partition, kept, 0, labels)
    tree = growth.planted(saplings, distances, fitted.type_rule.class_height)
    codes = sample.cells.type_features
    leaves = order.argsort()[leaves]
    tree = planting.with_stability(tree, partition, codes, leaves)
    given = {node: str(name) for node, name in zip(tree.types, names, strict=True) if name}
    routing = routing.renumbered(order.argsort())
    profiles = _profiles(fitted, sample, leaves, reader)
    return Catalogue(replace(tree, given=given), categories, summaries, routing, profiles)


def _of_categories(fitted: Fitted, sample: Sample, reader: CellReader | None) -> Catalogue:
    """Each category that holds cells is a type and a leaf."""
    probabilities = fitted.of_categories(sample.cells).clamp_min(1e-30)
    routing = _to_categories(probabilities, must_fill=False)
    categories = (routing.entries != UNUSED).nonzero()[:, 0]
    leaves = routing.leaves(probabilities, sample.cells)
    summaries = _summaries(fitted, sample, routing, leaves, categories, reader)

    earlier = fitted.catalogue
    numbers = _numbers(categories, summaries.sizes, earlier)
    order = numbers.argsort()
    summaries = summaries.take(order)
    saplings = [growth.Sapling.plain(k, str(k)) for k in numbers[order].tolist()]
    distances = cosine_distances(summaries.centres.numpy())
    tree = growth.planted(saplings, distances, CLASS_COSINE_DISTANCE)
    if earlier is not None:
        tree = _named_like(tree, earlier.tree)
    routing = routing.renumbered(order.argsort())
    profiles = _profiles(fitted, sample, order.argsort()[leaves], reader)
    return Catalogue(tree, categories[order], summaries, routing, profiles)


def _to_categories(probabilities: Tensor, must_fill: bool) -> Routing:
    ones = torch.ones(probabilities.shape[1])
    boost = _boost_to_fill(probabilities) if must_fill else ones
    is_used = (probabilities * boost).argmax(1).bincount(minlength=len(ones)) >= MIN_CELLS
    return Routing((is_used.cumsum(0) - 1).where(is_used, UNUSED), boost, ones)


def _with_leaves(
    routing: Routing, partition: Partition, probabilities: Tensor, sample: Sample
) -> tuple[Routing, Tensor, np.ndarray]:
    """A division for each category, the category of each leaf, and its number in the partition."""
    features, found = division_features(sample.cells), routing.weights(probabilities).argmax(1)
    types, leaves = torch.from_numpy(partition.types), torch.from_numpy(partition.leaves)
    categories: list[int] = []
    entries, divisions, origins = routing.entries.clone(), [], []
    for category in (routing.entries != UNUSED).nonzero()[:, 0].tolist():
        rows = (types == category) & (found == category)
        rows = rows if rows.any() else types == category
        present, labels = leaves[rows].unique(return_inverse=True)
        entries[category] = len(categories)
        division, kept = Division.fit(features[rows], labels, entries[[category]], len(categories))
        divisions += [division] * (len(kept) > 1)
        categories += [category] * len(kept)
        origins += present[kept].tolist()
    return (
        replace(routing, entries=entries, divisions=divisions),
        torch.tensor(categories),
        np.array(origins),
    )


def _refreshed(fitted: Fitted, sample: Sample, reader: CellReader | None) -> Catalogue:
    """With new summaries, except of leaves that these cells lack."""
    types = fitted.types
    leaves = fitted.leaves(sample.cells)
    new = _summaries(fitted, sample, types.routing, leaves, types.categories, reader)
    is_present = leaves.bincount(minlength=types.n_leaves) >= MIN_CELLS
    rows = torch.arange(types.n_leaves) + types.n_leaves * is_present
    types = replace(types, summaries=types.summaries.followed_by(new).take(rows))
    if reader is None:
        return types
    profiles = _profiles(fitted, sample, leaves, reader)
    earlier = profiles.in_own_genes(types.profiles.of_leaves(~is_present))
    return replace(types, profiles=profiles.of_leaves(is_present).followed_by(earlier))


def _profiles(
    fitted: Fitted, sample: Sample, leaves: Tensor, reader: CellReader | None
) -> Profiles:
    """A checkpoint has no data at hand, so it knows only the model's genes until it is resumed."""
    if reader is None:
        return Profiles.of(fitted.schema.known_genes, [sample.counts], sample.cells, leaves)
    return Profiles.of_rows(reader.dataset, sample.rows, sample.cells, leaves)


def _summaries(
    fitted: Fitted,
    sample: Sample,
    routing: Routing,
    leaves: Tensor,
    categories: Tensor,
    reader: CellReader | None,
) -> Summaries:
    """Of the sample, but with the sizes in all of the data. In an atlas they are estimates."""
    summaries = Summaries.of(
        fitted.network.rna, fitted.mixture, sample.cells, sample.counts, leaves, categories
    )
    if reader is None or reader.dataset.n_cells == len(sample.rows):
        return summaries
    n_cells = reader.dataset.n_cells
    rows = np.sort(np.random.default_rng(0).permutation(n_cells)[:MAX_COUNTED])
    counted = torch.zeros_like(summaries.sizes)
    for _, cells, _ in reader.chunks(rows):
        found = routing.leaves(fitted.of_categories(cells), cells)
        counted += found.bincount(minlength=len(counted))
    return replace(summaries, sizes=summaries.sizes.maximum(counted * n_cells // len(rows)))


def _numbers(categories: Tensor, sizes: Tensor, earlier: Catalogue | None) -> Tensor:
    """By size at first. Later a category keeps its number, and one that is taken up gets a new."""
    if earlier is None:
        return sizes.argsort(descending=True, stable=True).argsort()
    numbers = [int(leaf[1:]) for leaf in earlier.tree.leaves]
    known = dict(zip(earlier.categories.tolist(), numbers, strict=True))
    fresh = count(earlier.tree.next_type_number)
    return torch.tensor([known[k] if k in known else next(fresh) for k in categories.tolist()])


def _named_like(tree: Tree, earlier: Tree) -> Tree:
    given = {node: name for node, name in earlier.given.items() if node in tree.nodes}
    dropped = [node for node in earlier.dropped if node in tree.nodes]
    return replace(tree, given=given, dropped=dropped)


def _boost_to_fill(probabilities: Tensor) -> Tensor:
    """Raise the odds of each nearly empty type until it wins the cells that suit it best."""
    scores, n_types = probabilities.log(), probabilities.shape[1]
    log_boost = torch.zeros(n_types)
    for _ in range(20 * n_types):
        best, types = (scores + log_boost).max(1)
        sizes = types.bincount(minlength=n_types)
        if sizes.min() >= MIN_CELLS:
            break
        emptiest = sizes.argmin()
        shortfall = best - scores[:, emptiest] - log_boost[emptiest]
        log_boost[emptiest] += shortfall.kthvalue(MIN_CELLS).values + 0.01
    return log_boost.clamp_max(60).exp()
