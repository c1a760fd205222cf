"""From the arms' evidence to types, with finer leaves below them and a tree above."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from scvi_cplmix._config import TypeRule
from scvi_cplmix._discovery import consensus, exact
from scvi_cplmix._discovery.consensus import Tree
from scvi_cplmix._discovery.evidence import Evidence
from scvi_cplmix._discovery.gaps import softened
from scvi_cplmix._discovery.labels import (
    best_overlaps,
    compact,
    cross_table,
    drop_small,
)

Revision = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From each cell's type and coarse group to its new type."""


@dataclass
class Partition:
    """The type of each training cell, and how the arms came to it."""

    types: np.ndarray
    leaves: np.ndarray
    """The finest groups. Each lies within one type."""
    scores: np.ndarray
    """Leaves by leaves: the score at which they fall together."""
    stability: np.ndarray
    """For each leaf, how well the arms found its coarse group, its type and itself."""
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


def decide(
    arms: list[Evidence],
    features: Tensor,
    rule: TypeRule,
    n_types: int | None,
    max_types: int,
    *,
    domains: bool = False,
    revisions: Sequence[Revision] = (),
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
        types = revise(types, tree.groups_at(-rule.step)[tree.labels])
    return _described(
        types,
        tree,
        own,
        np.stack([arm.unseen for arm in arms]),
        points,
        rule,
        n_wanted,
        is_free=n_types is None,
    )


def _described(
    types: np.ndarray,
    tree: Tree,
    own: list[Tree],
    unseen: np.ndarray,
    points: np.ndarray,
    rule: TypeRule,
    n_wanted: int,
    *,
    is_free: bool,
) -> Partition:
    """Find the leaves within `types`, and measure how far each arm bears both out."""
    fine, leaves = tree.groups_at(rule.step)[tree.labels], np.zeros_like(types)
    for k in range(types.max() + 1):
        rows = types == k
        leaves[rows] = drop_small(compact(fine[rows]), points[rows]) + (
            leaves.max() + 1 if k else 0
        )
    home, first = (
        cross_table(leaves, tree.labels).argmax(1),
        np.unique(leaves, return_index=True)[1],
    )
    follows_tree = (cross_table(tree.labels, types) > 0).sum(1).max() == 1
    levels = tree.groups_at(-rule.step)[tree.labels], types, leaves
    stability, votes, repeats = np.zeros((len(home), 3)), [], np.zeros(len(types))
    for arm in own:
        default = arm.groups_at(0) if is_free else arm.groups_of(types.max() + 1)
        cuts = [
            groups[arm.labels]
            for groups in (arm.groups_at(-rule.step), default, arm.groups_at(rule.step))
        ]
        stability += np.column_stack(
            [
                best_overlaps(ours, theirs)[ours[first]]
                for ours, theirs in zip(levels, cuts, strict=True)
            ]
        )
        vote = cross_table(arm.labels, types).argmax(1)[arm.labels]
        # Where an arm has no cluster for a type, or no border was found, it takes the consensus.
        votes.append(np.where(np.isin(types, vote) & follows_tree, vote, types))
        repeats += cross_table(cuts[1], types).argmax(1)[cuts[1]] == types
    merges = consensus.linkage(-tree.scores.clip(max=consensus.SUREST))
    members = [[int(k)] for k in cross_table(tree.labels, types).argmax(1)]
    for pair in merges[:, :2].astype(int):
        members.append(sorted({*members[pair[0]], *members[pair[1]]}))
    return Partition(
        types=types,
        leaves=leaves,
        scores=tree.scores[np.ix_(home, home)].clip(max=consensus.SUREST),
        stability=stability / len(own) if len(own) > 1 else np.full_like(stability, np.nan),
        votes=np.stack(votes),
        unseen=unseen,
        repeats=repeats / len(own),
        pinned=np.full(len(types), -1),
        names=[None] * (types.max() + 1),
        merge_scores=(-merges[:, 2]).tolist(),
        merge_sides=[[members[int(k)] for k in pair] for pair in merges[:, :2]],
        n_types_wanted=n_wanted,
    )
