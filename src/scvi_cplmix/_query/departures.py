"""Tells the clusters of a query that are new from those that another batch has merely shifted.

A cluster's *departure* is the mean log fold change of the genes that differ most from its cells'
profiles, beyond noise. Another technology or condition makes every cluster depart. So what recurs
in other types is taken off, and the rest is set against what known cells show in this query.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from scvi_cplmix._features.cells import group_means
from scvi_cplmix._query.changes import Changes

N_MARKERS = 20
USUAL_GENES, FEWEST_GENES = 5000, 300
BAR = 0.4
"""By how much a new type's departure exceeds its allowance."""
LONE_ALLOWANCE = 1.1
"""Where no other type shows what the batch does. It is about what another donor does."""
LEAST_ALLOWANCE = 0.3
"""A state that the reference's profiles blur departs this much, even in its own batch."""
OWN_RESPONSE = 0.5
"""How much more than the other types one type may depart, and still be itself."""
WITH_STRENGTH = 0.6
"""The allowance that a cluster gets for each unit by which its batch effect exceeds another's."""
MOST_RESPONSE = 1.5
"""A cluster may show this many times what recurs in the others, or what sets its state apart."""
NEARER = 0.75
"""A doubtful cluster is new if its way to a new one is this much of that to the reference."""
ALIKE = 0.3
"""The cosine above which two clusters differ in the query as their types do in the reference."""
SAME_TYPE = 0.5


def departure(folds: Tensor, variances: Tensor | None = None) -> Tensor:
    """Of each row, as if among `USUAL_GENES`. The more genes, the larger the extremes."""
    n_genes = max(folds.shape[1], FEWEST_GENES)
    scale = (1 + math.log(USUAL_GENES / N_MARKERS)) / (1 + math.log(n_genes / N_MARKERS))
    sizes = folds.abs() if variances is None else folds.abs() - variances.sqrt()
    return scale * sizes.topk(min(N_MARKERS, folds.shape[1])).values.clamp_min(0).mean(1)


def judged(
    changes: Changes, clusters: Tensor, types: Tensor, is_treated: Tensor
) -> tuple[Tensor, Tensor]:
    """A mask of the new clusters, and what the batch adds to each of their genes.

    It takes each cell's cluster and type, and whether it is of a condition that is new.
    """
    members = one_hot(types.unique(return_inverse=True)[1]).float()
    composition = group_means(members, clusters, len(changes.observed))
    main_types = composition.argmax(1)
    witnesses = _are_alike(changes) & (main_types[:, None] != main_types)
    recurring = _recurring(changes, witnesses, main_types)
    folds = changes.observed - changes.expected
    # A new condition may turn on any genes. But its cells keep the markers of their type.
    treated = group_means(is_treated.float(), clusters, len(folds)) > 0.5
    # The far end of a known state lies beyond its last profile.
    further = _along(changes.states, folds - recurring)
    rest = (folds - recurring - further).abs().minimum(folds.abs())
    own = departure(rest.masked_fill(treated[:, None] & (folds > 0), 0), changes.variances)

    # Rows are judged, and columns are what they are measured against.
    strength = departure(recurring)
    yardsticks = own + WITH_STRENGTH * (strength[:, None] - strength).clamp_min(0)
    is_same_type = composition.sqrt() @ composition.sqrt().T > SAME_TYPE
    is_rival = is_same_type & (treated[:, None] == treated)
    best_of_type = yardsticks.where(is_rival, torch.inf).amin(1)
    of_others = _median_of_best(yardsticks.where(witnesses, torch.inf), main_types)
    allowance = (of_others + OWN_RESPONSE).nan_to_num(LONE_ALLOWANCE).minimum(best_of_type)
    excess = own - allowance.clamp_min(LEAST_ALLOWANCE)
    is_new = excess > BAR
    if is_new.any():
        to_new = apart(changes.observed, changes.variances, is_new).amin(0)
        is_new |= (excess > BAR / 2) & (to_new < NEARER * own)
    return is_new, recurring


def apart(log_shares: Tensor, variances: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
    """Some clusters by all: their departures from each other."""
    pairs = zip(log_shares[rows], variances[rows], strict=True)
    return torch.stack([departure(log_shares - own, variances + noise) for own, noise in pairs])


def _are_alike(changes: Changes) -> Tensor:
    """Pairs of clusters. New types share much too, but are not arranged like known ones."""
    observed, expected = (x - x.mean(0) for x in (changes.observed, changes.expected))
    lengths = _contrasts(observed, observed) * _contrasts(expected, expected)
    return _contrasts(observed, expected) > ALIKE * lengths.clamp_min(1e-6).sqrt()


def _contrasts(a: Tensor, b: Tensor) -> Tensor:
    """⟨a_k − a_l, b_k − b_l⟩ for each pair of rows."""
    products = a @ b.T
    return products.diagonal()[:, None] + products.diagonal() - products - products.T


def _recurring(changes: Changes, witnesses: Tensor, types: Tensor) -> Tensor:
    """The part of each cluster's folds that its `witnesses` show too. Each type has one vote."""
    folds, levels = changes.observed - changes.expected, changes.levels
    votes = witnesses / (witnesses.float() @ (types[:, None] == types).float()).clamp_min(1)
    shared = levels * (votes @ (folds * levels)) / (votes @ levels.square() + 0.1)
    return _along(shared, folds)


def _along(directions: Tensor, folds: Tensor) -> Tensor:
    """The multiple of each row's direction that comes nearest to its folds."""
    slopes = (directions * folds).sum(1) / directions.square().sum(1).clamp_min(1e-6)
    return directions * slopes.clamp(0, MOST_RESPONSE)[:, None]


def _median_of_best(values: Tensor, types: Tensor) -> Tensor:
    """Of each row, over the types of the columns. NaN where all are infinite."""
    best = torch.full((len(values), int(types.max()) + 1), torch.inf)
    best.scatter_reduce_(1, types.expand_as(values), values, "amin")
    return best.nan_to_num(posinf=torch.nan).nanmedian(1).values
