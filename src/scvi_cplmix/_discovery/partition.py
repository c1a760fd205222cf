"""From the arms' evidence to types, with finer leaves below them and a tree above."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from scvi_cplmix._config import MAX_FOUND_TYPES, TypeRule
from scvi_cplmix._discovery import consensus, evidence, exact
from scvi_cplmix._discovery.consensus import Tree
from scvi_cplmix._discovery.evidence import Evidence
from scvi_cplmix._discovery.gaps import softened
from scvi_cplmix._discovery.labels import (
    best_overlaps,
    compact,
    cross_table,
)
from scvi_cplmix._discovery.leaves import find_leaves

SPARE_CLUSTERS = 1.5
UNMERGED = TypeRule(step=consensus.SUREST)
"""By this rule, the leaves are the clusters that the arms share."""


class Context(NamedTuple):
    """The groups above and below each cell's type."""

    coarse: np.ndarray
    clusters: np.ndarray


Revision = Callable[[np.ndarray, Context], np.ndarray]
"""From each cell's type to its new type."""


class Views(NamedTuple):
    """Some cells, as each arm sees them."""

    features: Tensor
    of_arms: list[Tensor]
    """Each arm's own version of the features."""
    unseen: np.ndarray
    """Arms by cells: a mask of those that each arm goes without."""
    candidates: Tensor
    """The cells among which each arm picks a cell's nearest."""
    counts: sparse.csr_array | None = None
    uncorrected: Tensor | None = None
    """The features with the effects of batches."""
    conditions: sparse.csr_array | None = None
    """Cells by the levels of the state covariates."""

    def evidence(self, rule: TypeRule, n_types: int | None = None) -> list[Evidence]:
        """What each arm finds by itself."""
        at_least = math.ceil(SPARE_CLUSTERS * (n_types or 0))
        own = self.of_arms, self.unseen, self.candidates
        return evidence.gather(*own, rule, self.counts, self.uncorrected, at_least)


@dataclass
class Partition:
    """The type of each training cell, and how the arms came to it."""

    types: np.ndarray
    leaves: np.ndarray
    """The finest groups. Each lies within one type."""
    scores: np.ndarray
    """Leaves by leaves: the score at which they fall together."""
    stability: np.ndarray
    """For each leaf, how well the arms found its type and itself."""
    arms: list[Tree]
    """Each arm's own."""
    votes: np.ndarray
    """Arms by cells: the type that each arm's own evidence gives."""
    unseen: np.ndarray
    """Arms by cells: a mask of those that each arm went without."""
    repeats: np.ndarray
    """For each cell, the share of arms whose own types keep it with the rest of its type."""
    pinned: np.ndarray
    """The type that the user gave each cell, or -1."""
    names: list[str | None]
    """The user's name of each type, if it has one."""
    merge_scores: list[float]
    """From the clusters that the arms share down to one type."""
    merge_sides: list[list[list[int]]]
    """For each merge, the types on either side."""
    n_types_wanted: int
    """The number of types that the data asked for, before any ceiling."""

    @property
    def targets(self) -> np.ndarray:
        """Arms by cells: what each arm is trained towards, and -1 for the cells that it lacks."""
        return np.where(self.unseen, -1, self.votes)


def propose(
    views: Views,
    rule: TypeRule,
    n_types: int | None = None,
    max_types: int = MAX_FOUND_TYPES,
    *,
    domains: bool = False,
    revisions: Sequence[Revision] = (),
) -> Partition:
    """A split of some cells: of all at the start, or of a branch, a type or a query."""
    arms = views.evidence(rule, n_types)
    return decide(
        arms,
        views.features,
        rule,
        n_types,
        max_types,
        domains=domains,
        revisions=revisions,
        conditions=views.conditions,
    )


def decide(
    arms: list[Evidence],
    features: Tensor,
    rule: TypeRule,
    n_types: int | None,
    max_types: int,
    *,
    domains: bool = False,
    revisions: Sequence[Revision] = (),
    conditions: sparse.csr_array | None = None,
) -> Partition:
    """The consensus of the arms, cut where the rule says or at `n_types`, and then revised."""
    (tree, own), points = (
        consensus.agree(arms, consensus.shared_clusters(arms), rule),
        softened(features),
    )
    groups = tree.groups_at(0)
    n_wanted = int(groups.max()) + 1
    if n_types is None:
        types = (groups if n_wanted <= max_types else tree.groups_of(max_types))[tree.labels]
    else:
        types = exact.cut(tree, points, n_types, domains)
    for revise in revisions:
        types = revise(types, Context(tree.groups_at(-rule.step)[tree.labels], tree.labels))
    leaves = find_leaves(types, tree.groups_at(rule.step)[tree.labels], points, conditions)
    return _described(
        types,
        leaves,
        tree,
        own,
        np.stack([arm.unseen for arm in arms]),
        rule,
        n_wanted,
        is_free=n_types is None and n_wanted <= max_types,
    )


def repeats_within(found: Partition, islands: np.ndarray) -> np.ndarray:
    """:attr:`Partition.repeats`, if each arm were told the island of each type."""
    of_cells = islands[found.types]
    cuts = (arm.groups_at(0)[arm.labels] * len(islands) + of_cells for arm in found.arms)
    return np.mean([_keeps_together(compact(cut), found.types) for cut in cuts], 0)


def _keeps_together(groups: np.ndarray, types: np.ndarray) -> np.ndarray:
    """Whether each cell is of the commonest type in its group."""
    return cross_table(groups, types).argmax(1)[groups] == types


def _described(
    types: np.ndarray,
    leaves: np.ndarray,
    tree: Tree,
    own: list[Tree],
    unseen: np.ndarray,
    rule: TypeRule,
    n_wanted: int,
    *,
    is_free: bool,
) -> Partition:
    """Measure how far each arm bears out the `types` and their `leaves`."""
    home, first = (
        cross_table(leaves, tree.labels).argmax(1),
        np.unique(leaves, return_index=True)[1],
    )
    follows_tree = (cross_table(tree.labels, types) > 0).sum(1).max() == 1
    levels = types, leaves
    stability, votes, repeats = np.zeros((len(home), len(levels))), [], np.zeros(len(types))
    for arm in own:
        default = arm.groups_at(0) if is_free else arm.groups_of(types.max() + 1)
        cuts = default[arm.labels], arm.groups_at(rule.step)[arm.labels]
        stability += np.column_stack(
            [
                best_overlaps(ours, theirs)[ours[first]]
                for ours, theirs in zip(levels, cuts, strict=True)
            ]
        )
        vote = cross_table(arm.labels, types).argmax(1)[arm.labels]
        # Where an arm has no cluster for a type, or no border was found, it takes the consensus.
        votes.append(np.where(np.isin(types, vote) & follows_tree, vote, types))
        repeats += _keeps_together(cuts[0], types)
    merges = consensus.linkage(-tree.scores.clip(max=consensus.SUREST))
    members = [[int(k)] for k in cross_table(tree.labels, types).argmax(1)]
    for pair in merges[:, :2].astype(int):
        members.append(sorted({*members[pair[0]], *members[pair[1]]}))
    return Partition(
        types=types,
        leaves=leaves,
        scores=tree.scores[np.ix_(home, home)].clip(max=consensus.SUREST),
        stability=stability / len(own) if len(own) > 1 else np.full_like(stability, np.nan),
        arms=own,
        votes=np.stack(votes),
        unseen=unseen,
        repeats=repeats / len(own),
        pinned=np.full(len(types), -1),
        names=[None] * (types.max() + 1),
        merge_scores=(-merges[:, 2]).tolist(),
        merge_sides=[[members[int(k)] for k in pair] for pair in merges[:, :2]],
        n_types_wanted=n_wanted,
    )
