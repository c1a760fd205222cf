"""Names types after the marker genes that the user knows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count

import numpy as np
import pandas as pd

from scvi_cplmix._analysis import labels
from scvi_cplmix._analysis.sums import VARIANCE_FLOOR, Sums
from scvi_cplmix._data.covariates import as_list
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples, warn
from scvi_cplmix._taxonomy import edits
from scvi_cplmix._taxonomy.tree import Tree

MIN_SCORE = 0.5
MIN_LEAD = 0.25


def by_markers(
    fitted: Fitted, reader: CellReader, markers: Mapping[str, Iterable[str] | str], merge: bool
) -> tuple[Tree, pd.DataFrame]:
    """The tree with the clear matches named, and the evidence for every type."""
    level, columns = fitted.types.default, _columns(markers, reader.dataset.genes)
    sums = Sums.of(reader.dataset, labels.types_of(fitted, reader, level), len(level.names))
    strength = _strength(sums)
    # The column of zeros is the runner-up where there is only one name.
    scores = np.column_stack(
        [*(strength[:, genes].mean(1) for genes in columns.values()), np.zeros(len(strength))]
    )
    (best, second), names = (
        np.argsort(-scores, 1, kind="stable")[:, :2].T,
        np.array([*columns, ""], object),
    )
    score, runner_up_score = np.sort(scores, 1)[:, :-3:-1].T
    tree = fitted.types.tree
    is_free = ~np.array([tree.is_named(node) for node in level.nodes])
    symbols = reader.dataset.genes.symbols
    evidence = pd.DataFrame(
        {
            "best_match": names[best],
            "score": score,
            "runner_up": names[second],
            "runner_up_score": runner_up_score,
            "markers_on": [
                ", ".join(symbols[g] for g in columns[name] if own[g] >= MIN_SCORE)
                for name, own in zip(names[best], strength, strict=True)
            ],
            "named": is_free & (score >= MIN_SCORE) & (score - runner_up_score >= MIN_LEAD),
        },
        pd.Index(level.names, name="type"),
    )
    matches = evidence["best_match"].set_axis(level.nodes)[evidence["named"].to_numpy()].to_dict()
    return edits.renamed(tree, matches if merge else _kept_apart(tree, matches)), evidence


def _kept_apart(tree: Tree, matches: dict[str, str]) -> dict[str, str]:
    """Types that would share a name get numbers after it. A node of just those gets the name."""
    taken = set(tree.names.values())
    names = {}
    for name, n_types in Counter(matches.values()).items():
        nodes = [node for node, match in matches.items() if match == name]
        rivals = [node for node in tree.rows if tree.names[node] == name]
        if n_types == 1 and all(tree.are_nested(nodes[0], rival) for rival in rivals):
            names[nodes[0]] = name
            continue
        numbered = (f"{name}_{k}" for k in count())
        free = (x for x in numbered if x not in taken and x not in matches.values())
        names |= dict(zip(nodes, free, strict=False))
        rows = sorted(row for node in nodes for row in tree.rows[node])
        common = [above for above in tree.lineage(nodes[0]) if tree.rows[above] == rows]
        if common and not rivals and not tree.is_named(common[-1]):
            names[common[-1]] = name
    return names


def _strength(sums: Sums) -> np.ndarray:
    """Types by genes: from 0 in the type with the least to 1 in that with the most.

    A gene whose range is less than its spread within types, as when its own type is absent, stays
    well below 1 everywhere.
    """
    means = sums.mean(sums.logged)
    spread = np.sqrt(np.nanmax(sums.mean(sums.logged_squares) - means**2, 0) + VARIANCE_FLOOR)
    above = means - np.nanmin(means, 0)
    return np.nan_to_num(above / np.maximum(np.nanmax(above, 0), spread))


def _columns(markers: Mapping[str, Iterable[str] | str], genes: Genes) -> dict[str, np.ndarray]:
    if (
        not isinstance(markers, Mapping)
        or not markers
        or not all(isinstance(name, str) and name.strip() for name in markers)
    ):
        raise InputError("`markers` must be a dict from names to genes, such as {'B': ['MS4A1']}.")
    wanted = {
        name: pd.Index(as_list(listed), dtype=object).unique() for name, listed in markers.items()
    }
    sought = pd.Index(
        [gene for listed in wanted.values() for gene in listed], dtype=object
    ).unique()
    place = pd.Series(genes.look_up(sought), sought)
    for name, listed in wanted.items():
        if (place[listed] < 0).all():
            raise InputError(
                f"None of the markers of {name!r} ({examples(listed)}) is a gene of the data, "
                f"which has names such as {examples(genes.symbols[:3])}."
            )
    if (place < 0).any():
        warn(
            "These markers are not in the data, and are left out: "
            f"{examples(sought[place < 0], 8)}."
        )
    return {name: place[listed].loc[lambda x: x >= 0].to_numpy() for name, listed in wanted.items()}
