"""Notices a spatial graph that was built on slides which lie on top of each other.

Each slide has coordinates of its own, so a search among all cells links strangers. But clones,
matched assays and aligned sections are linked across samples for good reason. The expression tells
them apart: strangers are less alike than cells that are linked within a slide.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._messages import InputError, warn

NEEDED_LIKENESS = {"type": 0.8, "state": 0.25}
"""Of links across slides, over that of links within. A clone's state may drift between samples."""
NOTICED, REFUSED = 0.05, 0.2
"""Shares of a slide's links that lead to others. A few may be the borders of adjacent regions."""
MIN_LINKS, MAX_LINKS = 50, 3000
N_AXES = 20
STANDARD_ERRORS = 3


def check_overlay(dataset: Dataset, keys: Iterable[str | None], prior: str) -> None:
    """Refuse the graph if it links strangers across the groups of one of these columns."""
    graph, source = dataset.layout.graph, dataset.source
    if graph is None or prior not in NEEDED_LIKENESS:
        return
    links = np.column_stack(sparse.triu(graph, format="coo").coords)
    for key in dict.fromkeys(keys):
        if key is None or key not in source.column_names:
            continue
        slides = pd.factorize(source.column(key), use_na_sentinel=False)[0]
        across, within, largest_share = _links_of_mixed_slides(links, slides)
        if len(across) < MIN_LINKS or (len(within) >= MIN_LINKS and _are_clones(graph)):
            continue
        if not _links_strangers(dataset, slides, across, within, prior):
            continue
        message = (
            f"{len(across) / len(links):.0%} of the links in adata.obsp"
            f"[{dataset.layout.graph_key!r}] join cells of different {key!r}, and those cells are "
            "less alike than linked cells should be. Slides that share coordinates cause this. "
            "Build the graph within each, as with "
            f"`squidpy.gr.spatial_neighbors(adata, library_key={key!r})`."
        )
        if largest_share > REFUSED:
            raise InputError(
                f"{message} If the links are meant, pass {key!r} in `categorical_covariate_keys` "
                "instead, which is not checked."
            )
        warn(message)


def _links_of_mixed_slides(
    links: np.ndarray, slides: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The links across and within slides that have many of the first kind, and their top share."""
    ends = slides[links]
    crosses = ends[:, 0] != ends[:, 1]
    n_links = np.bincount(ends.ravel())
    shares = np.bincount(ends.ravel(), crosses.repeat(2)) / n_links.clip(1)
    is_involved = (shares > NOTICED)[ends].any(1)
    largest_share = shares[n_links >= n_links.mean() / 10].max() if len(links) else 0
    return links[is_involved & crosses], links[is_involved & ~crosses], largest_share


def _are_clones(graph: sparse.csr_array) -> bool:
    """Whether the cells form groups that are linked throughout, as no tissue is."""
    groups = connected_components(graph, directed=False)[1]
    n_others = np.bincount(groups)[groups] - 1
    return bool((np.diff(graph.indptr) == n_others).all())


def _links_strangers(
    dataset: Dataset, slides: np.ndarray, across: np.ndarray, within: np.ndarray, prior: str
) -> bool:
    rng = np.random.default_rng(0)
    across, within = (rng.permutation(links)[:MAX_LINKS] for links in (across, within))
    rows, ends = np.unique(np.vstack([across, within]), return_inverse=True)
    features = _main_axes(dataset, rows)
    # A slide's mean may be a batch effect, or the tissue that it shares with the next field.
    for means in (features.groupby(slides[rows]).transform("mean"), features.mean()):
        first, second = (features - means).to_numpy()[ends.reshape(-1, 2).T]
        likeness = (first * second).sum(1)
        if not _falls_short(likeness[: len(across)], likeness[len(across) :], prior):
            return False
    return True


def _falls_short(across: np.ndarray, within: np.ndarray, prior: str) -> bool:
    """Whether the likeness of links across slides is too low. That of strangers averages 0."""
    noise = across.var() / len(across)
    if len(within) < MIN_LINKS:  # nothing to compare with, but chance
        return prior == "type" and across.mean() < STANDARD_ERRORS * np.sqrt(noise)
    needed = NEEDED_LIKENESS[prior] * within
    noise += needed.var() / len(needed)
    return needed.mean() - across.mean() > STANDARD_ERRORS * np.sqrt(noise)


def _main_axes(dataset: Dataset, rows: np.ndarray) -> pd.DataFrame:
    counts = sparse.vstack([chunk for _, chunk in dataset.model_genes(rows)], format="csr")
    left, spreads, _ = randomized_svd(normalize(counts, "l1").sqrt(), N_AXES, random_state=0)
    return pd.DataFrame(left * spreads)
