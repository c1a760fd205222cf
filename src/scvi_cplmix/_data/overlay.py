"""Notices a spatial graph that was built on slides which lie on top of each other.

Each slide has coordinates of its own, so a search among all cells links strangers. But clones,
matched assays and aligned sections are linked across samples for good reason. The expression tells
them apart: strangers are less alike than cells that are linked within a slide.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._messages import InputError

NEEDED_LIKENESS = {"type": 0.8, "state": 0.25}
"""Of links across slides, over that of links within. A clone's state may drift between samples."""
MAX_SHARE_AT_BORDERS = 0.2
"""Adjacent fields of view are linked only along their borders, and are left alone."""
MIN_LINKS, MAX_LINKS = 50, 3000
N_AXES = 20
STANDARD_ERRORS = 3


def refuse_overlay(dataset: Dataset, keys: Iterable[str | None], prior: str) -> None:
    """Refuse the graph if it links strangers across the groups of one of these columns."""
    graph, source = dataset.layout.graph, dataset.source
    if graph is None or prior not in NEEDED_LIKENESS:
        return
    links = np.column_stack(sparse.triu(graph, format="coo").coords)
    for key in dict.fromkeys(keys):
        if key is None or key not in source.column_names:
            continue
        slides = pd.factorize(source.column(key), use_na_sentinel=False)[0]
        across, within = _links_of_mixed_slides(links, slides)
        if len(across) >= MIN_LINKS and _links_strangers(dataset, slides, across, within, prior):
            raise InputError(
                f"{len(across) / len(links):.0%} of the links in adata.obsp"
                f"[{dataset.layout.graph_key!r}] join cells of different {key!r}, and those cells "
                "are less alike than linked cells should be. Slides that share coordinates cause "
                "this. Build the graph within each, as with "
                f"`squidpy.gr.spatial_neighbors(adata, library_key={key!r})`."
            )


def _links_of_mixed_slides(links: np.ndarray, slides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The links across and within those slides that have many of the first kind."""
    ends = slides[links]
    crosses = ends[:, 0] != ends[:, 1]
    n_links = np.bincount(ends.ravel())
    n_across = np.bincount(ends.ravel(), crosses.repeat(2))
    is_involved = (n_across > MAX_SHARE_AT_BORDERS * n_links)[ends].any(1)
    return links[is_involved & crosses], links[is_involved & ~crosses]


def _links_strangers(
    dataset: Dataset, slides: np.ndarray, across: np.ndarray, within: np.ndarray, prior: str
) -> bool:
    rng = np.random.default_rng(0)
    across, within = (rng.permutation(links)[:MAX_LINKS] for links in (across, within))
    rows, ends = np.unique(np.vstack([across, within]), return_inverse=True)
    first, second = _features(dataset, rows, slides[rows])[ends.reshape(-1, 2).T]
    of_across, of_within = np.split((first * second).sum(1), [len(across)])
    noise = of_across.var() / len(of_across)
    if len(within) < MIN_LINKS:  # nothing to compare with, but chance
        return prior == "type" and of_across.mean() < STANDARD_ERRORS * np.sqrt(noise)
    needed = NEEDED_LIKENESS[prior] * of_within
    noise += needed.var() / len(needed)
    return needed.mean() - of_across.mean() > STANDARD_ERRORS * np.sqrt(noise)


def _features(dataset: Dataset, rows: np.ndarray, slides: np.ndarray) -> np.ndarray:
    """Main axes of the cells, less their slide's mean, so that strangers' products average 0."""
    counts = sparse.vstack([chunk for _, chunk in dataset.model_genes(rows)], format="csr")
    left, spreads, _ = randomized_svd(normalize(counts, "l1").sqrt(), N_AXES, random_state=0)
    features = pd.DataFrame(left * spreads)
    return (features - features.groupby(slides).transform("mean")).to_numpy()
