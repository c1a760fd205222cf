"""Writes the catalogue of a mixture's types."""

from dataclasses import replace
from itertools import count

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import calibration
from scvi_cplmix._seeding import seeded
from scvi_cplmix._taxonomy.catalogue import LEVELS, Catalogue
from scvi_cplmix._taxonomy.routing import UNUSED, Division, Routing, division_features
from scvi_cplmix._taxonomy.summaries import Summaries

# scanpy cannot rank the genes of a group of one cell.
MIN_CELLS = 2
COARSE_COSINE_DISTANCE = 0.7


@seeded(0)
def catalogued(
    fitted: Fitted, sample: Sample, partition: Partition | None, reader: CellReader | None
) -> Fitted:
    """The model with a catalogue of its types as they stand, which makes it usable.

    Training that goes on has no `partition`, and keeps the types' ids, names and leaves.
    """
    earlier = fitted.catalogue
    if (
        earlier is not None
        and partition is None
        and (fitted.settings.recipe.guided or earlier.routing.divisions)
    ):
        fitted = replace(fitted, catalogue=_refreshed(fitted, sample))
        return replace(fitted, catalogue=_counted(fitted, sample, reader))
    fitted = replace(fitted, catalogue=_new(fitted, sample, partition))
    catalogue = _numbered_by_size(_counted(fitted, sample, reader))
    return replace(
        fitted,
        catalogue=catalogue if earlier is None or partition else _named_like(catalogue, earlier),
    )


def _new(fitted: Fitted, sample: Sample, partition: Partition | None) -> Catalogue:
    cells, mixture = sample.cells, fitted.mixture
    probabilities = fitted.of_categories(cells).clamp_min(1e-30)
    ones = torch.ones(mixture.arms.n_types)
    boost = (
        _boost_to_fill(probabilities)
        if partition and (fitted.settings.n_types or any(partition.names))
        else ones
    )
    is_used = (probabilities * boost).argmax(1).bincount(minlength=len(ones)) >= MIN_CELLS
    routing = Routing((is_used.cumsum(0) - 1).where(is_used, UNUSED), boost, ones)
    categories = is_used.nonzero()[:, 0]
    if partition is not None:
        routing, categories, origins = _with_leaves(routing, partition, probabilities, sample)
        routing.temperatures = calibration.temperatures(mixture, cells, partition, routing)
    summaries = Summaries.of(
        fitted.network.rna,
        mixture,
        cells,
        sample.counts,
        routing.leaves(probabilities, cells),
        categories,
    )
    if partition is None:
        names, stability = [""] * len(categories), np.full((len(categories), len(LEVELS)), np.nan)
        distances, height = cosine_distances(summaries.centres), COARSE_COSINE_DISTANCE
    else:
        names, stability = (
            [partition.names[k] or "" for k in categories],
            partition.stability[origins],
        )
        distances, height = (
            torch.from_numpy(np.exp(-partition.scores[np.ix_(origins, origins)])),
            float(np.exp(fitted.type_rule.step)),
        )
        # Far apart, a few stray links would decide the order. Likeness of expression is surer.
        distances = distances.where(
            distances < height, height * (1 + cosine_distances(summaries.decoded_centres))
        )
    return Catalogue(
        names,
        categories.tolist(),
        [False] * len(names),
        categories,
        torch.from_numpy(stability).float(),
        distances.float(),
        height,
        summaries,
        routing,
    )


def cosine_distances(centres: Tensor) -> Tensor:
    """Heights for types that no consensus relates."""
    return torch.from_numpy(np.nan_to_num(cdist(centres, centres, "cosine")).clip(0))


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


def _refreshed(fitted: Fitted, sample: Sample) -> Catalogue:
    """With new summaries, except of leaves that these cells lack."""
    types = fitted.types
    new = Summaries.of(
        fitted.network.rna,
        fitted.mixture,
        sample.cells,
        sample.counts,
        fitted.leaves(sample.cells),
        types.categories,
    )
    rows = torch.arange(len(types.ids)) + len(types.ids) * (new.sizes >= MIN_CELLS)
    return replace(types, summaries=types.summaries.followed_by(new).take(rows))


def _counted(fitted: Fitted, sample: Sample, reader: CellReader | None) -> Catalogue:
    """With the sizes in all of the data, if training saw only a sample."""
    types = fitted.types
    if reader is None or reader.dataset.n_cells == len(sample.rows):
        return types
    sizes = torch.zeros_like(types.summaries.sizes)
    for _, cells, _ in reader.chunks(np.arange(reader.dataset.n_cells)):
        sizes += fitted.leaves(cells).bincount(minlength=len(sizes))
    return replace(types, summaries=replace(types.summaries, sizes=sizes))


def _numbered_by_size(catalogue: Catalogue) -> Catalogue:
    types, sizes = catalogue.categories.unique(return_inverse=True)[1], catalogue.summaries.sizes
    rank = types.bincount(sizes).argsort(descending=True, stable=True).argsort()[types]
    order = torch.from_numpy(np.lexsort((-sizes.numpy(), rank.numpy())))
    ordered, ids = (
        catalogue.take(order, catalogue.routing.renumbered(order.argsort())),
        rank[order].tolist(),
    )
    taken = set(ordered.leaf_names)
    names = [
        name or str(k) + "'" * (str(k) in taken)
        for name, k in zip(ordered.leaf_names, ids, strict=True)
    ]
    return replace(ordered, leaf_names=names, ids=ids)


def _named_like(catalogue: Catalogue, earlier: Catalogue) -> Catalogue:
    """With what the user knows each category by. One that has come into use gets a new id."""
    known = dict(
        zip(
            earlier.categories.tolist(),
            zip(earlier.ids, earlier.leaf_names, earlier.dropped, strict=True),
            strict=True,
        )
    )
    fresh = count(max(earlier.ids) + 1)
    rows = [
        known.get(category) or (k := next(fresh), str(k), False)
        for category in catalogue.categories.tolist()
    ]
    ids, names, dropped = map(list, zip(*rows, strict=True))
    order = torch.tensor(ids).argsort()
    named = replace(catalogue, ids=ids, leaf_names=names, dropped=dropped)
    return named.take(order, named.routing.renumbered(order.argsort()))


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
