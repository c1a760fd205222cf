"""The graph priors: the Correlated VAE's three tasks, tissue domains, and edge weights."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import expit
from sklearn.cluster import SpectralClustering
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import kneighbors_graph

from benchmarks import baselines
from benchmarks.runner import Job, task_grid, timed
from benchmarks.suite import codes
from scvi_cplmix import CplMixVI
from scvi_cplmix._graph.forests import forest_weights
from scvi_cplmix._graph.prior import CORRELATION

N_NEIGHBOURS = 6
N_STATES = 20
"""For the tasks that rank cells by their states, with or without a graph."""
N_RANKED = 500
STATE_METHODS = ["plain", "state", "state_pairwise"]
DOMAIN_METHODS = ["plain", "type", "averaged_pcs", "banksy"]
DOMAIN_COLUMNS = {"dlpfc_151510": "cell_type", "osmfish": "region"}


def spatial_graph(adata: AnnData, by: str | None = None) -> sparse.csr_array:
    """Links to each cell's nearest in space, within the sections that `by` names."""
    sections = np.zeros(adata.n_obs) if by is None else adata.obs[by].cat.codes.to_numpy()
    order = np.argsort(sections, kind="stable")
    places = np.asarray(adata.obsm["spatial"])
    blocks = [kneighbors_graph(places[sections == s], N_NEIGHBOURS) for s in np.unique(sections)]
    graph = sparse.csr_array(sparse.block_diag(blocks))[order.argsort()][:, order.argsort()]
    return graph.maximum(graph.T)


def _trained(adata: AnnData, graph: sparse.sparray, job: Job, **options: int) -> CplMixVI:
    prior = None if job.method == "plain" else job.method
    adata.obsp["graph"] = sparse.csr_matrix(graph)
    CplMixVI.setup_anndata(adata, graph_key=prior and "graph")
    model = CplMixVI(adata, graph_prior=prior, seed=job.seed, **options)
    model.train(enable_progress_bar=False)
    return model


def _distances(
    model: CplMixVI, rows: np.ndarray, columns: np.ndarray, adata: AnnData
) -> np.ndarray:
    pairs = np.stack(np.meshgrid(rows, columns, indexing="ij"), -1).reshape(-1, 2)
    return model.get_pair_distances(pairs, adata).reshape(len(rows), len(columns))


def _links(first: np.ndarray, second: np.ndarray, n_cells: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(first)), (first, second)), shape=(n_cells, n_cells))


def tree(folder: Path, job: Job, n_nodes: int = 10_000) -> dict[str, float]:
    """Spectral clustering of the learned distances on a random tree, against a planted split."""
    rng = np.random.default_rng(job.seed)
    parents = (rng.random(n_nodes) * np.arange(n_nodes)).astype(int)
    z = rng.normal(size=(n_nodes, 100))
    for node in range(1, n_nodes):
        z[node] = CORRELATION * z[parents[node]] + (1 - CORRELATION**2) ** 0.5 * z[node]
    hidden = np.maximum(z @ rng.normal(0, (2 / 400) ** 0.5, (100, 300)), 0)
    chance = expit(hidden @ rng.normal(0, (2 / 1300) ** 0.5, (300, 1000)))
    adata = AnnData((rng.random(chance.shape) < chance).astype(np.float32))
    leading = np.linalg.svd(z - z.mean(0), full_matrices=False)[0][:, 0]
    graph = _links(np.arange(1, n_nodes), parents[1:], n_nodes)
    model = _trained(adata, graph, job, n_types=1, n_states=N_STATES)
    scored = rng.permutation(n_nodes)[:2000]
    distances = _distances(model, scored, scored, adata)
    affinity = np.exp(-(distances + distances.T) / 4)
    found = SpectralClustering(2, affinity="precomputed", random_state=0).fit_predict(affinity)
    return {"nmi": normalized_mutual_info_score((leading > np.median(leading))[scored], found)}


def ncrr(distances: np.ndarray, held_out: np.ndarray, trained_on: np.ndarray) -> float:
    """Normalised cumulative reciprocal rank of held-out links. Ties count against."""
    scores = []
    for row, hidden, known in zip(distances, held_out, trained_on, strict=True):
        ranks = (row[~known] <= row[hidden, None]).sum(1)
        scores.append((1 / ranks).sum() / (1 / np.arange(1, len(ranks) + 1)).sum())
    return float(np.mean(scores))


def link_prediction(folder: Path, job: Job) -> dict[str, float]:
    """Rank a tenth of the spatial links of `dlpfc_151510`, which the model never saw."""
    adata, rng = anndata.read_h5ad(folder / "dlpfc_151510.h5ad"), np.random.default_rng(job.seed)
    edges = sparse.triu(spatial_graph(adata)).tocoo()
    is_hidden = rng.random(edges.nnz) < 0.1
    hidden, known = (
        _links(edges.row[m], edges.col[m], adata.n_obs) for m in (is_hidden, ~is_hidden)
    )
    model = _trained(adata, known, job, n_states=N_STATES)
    hidden, known = hidden + hidden.T, known + known.T + sparse.eye_array(adata.n_obs)
    rows = rng.permutation(np.flatnonzero(hidden.sum(1)))[:N_RANKED]
    distances = _distances(model, rows, np.arange(adata.n_obs), adata)
    return {"ncrr": ncrr(distances, hidden[rows].toarray() > 0, known[rows].toarray() > 0)}


def matching(folder: Path, job: Job) -> dict[str, float]:
    """Split each `pbmc4k` cell's genes at random, and find the other half of held-out cells."""
    rng = np.random.default_rng(job.seed)
    counts = anndata.read_h5ad(folder / "pbmc4k.h5ad").X.toarray()
    counts = counts[rng.permutation(len(counts))]

    def halves(cells: np.ndarray) -> AnnData:
        mask = rng.random(cells.shape) < 0.5
        return AnnData(np.concatenate([cells * mask, cells * ~mask]))

    training, held_out = halves(counts[N_RANKED:]), halves(counts[:N_RANKED])
    first = np.arange(training.n_obs // 2)
    graph = _links(first, first + len(first), training.n_obs)
    # A gene that one half has and the other lacks would part the halves into two types.
    model = _trained(training, graph, job, n_types=1, n_states=N_STATES)
    rows = np.arange(N_RANKED)
    distances = _distances(model, rows, rows + N_RANKED, held_out)
    return {
        "reciprocal_rank": float((1 / (distances <= distances.diagonal()[:, None]).sum(1)).mean())
    }


def domains(folder: Path, job: Job) -> dict[str, float]:
    """Tissue domains, with their number given."""
    adata = anndata.read_h5ad(folder / f"{job.dataset}.h5ad")
    truth, graph = adata.obs[DOMAIN_COLUMNS[job.dataset]].to_numpy(str), spatial_graph(adata)
    n_domains = len(set(truth))
    if job.method in ("plain", "type"):
        found = codes(_trained(adata, graph, job, n_types=n_domains))
        return {"ari": adjusted_rand_score(truth, found)}
    scores = []
    for embedding in _spatial_embeddings(adata, job):
        mixture = GaussianMixture(n_domains, covariance_type="tied", random_state=job.seed)
        leiden = baselines.Leiden(embedding, job.seed).with_count(n_domains)
        scores += [adjusted_rand_score(truth, x) for x in (mixture.fit_predict(embedding), leiden)]
    return {"ari": max(scores)}


def _spatial_embeddings(adata: AnnData, job: Job) -> list[np.ndarray]:
    if job.method == "banksy":
        return [baselines.banksy_components(adata, job.seed)]
    components = baselines.principal_components(adata, None, job.seed)
    places = adata.obsm["spatial"]
    return [
        kneighbors_graph(places, n + 1, include_self=True) @ components / (n + 1)
        for n in (6, 18, 40)
    ]


def cell_types(folder: Path, job: Job) -> dict[str, float]:
    """Cell types in MERFISH sections, which a prior on the state must not harm."""
    adata = anndata.read_h5ad(folder / f"{job.dataset}.h5ad")
    model = _trained(adata, spatial_graph(adata, by="batch"), job)
    return {"ari": adjusted_rand_score(adata.obs["cell_type"], codes(model))}


def edge_weights(folder: Path, job: Job, n_cells: int = 1_000_000) -> dict[str, float]:
    """The time to weight the edges of a million random points in the plane."""
    places = np.random.default_rng(job.seed).random((n_cells, 2))
    graph = spatial_graph(
        AnnData(obs=pd.DataFrame(index=map(str, range(n_cells))), obsm={"spatial": places})
    )
    return {"weighting_seconds": timed(lambda: forest_weights(graph))[1]}


TASKS: dict[str, tuple[Callable[[Path, Job], dict[str, float]], list[str]]] = {
    "tree": (tree, STATE_METHODS),
    "link_prediction": (link_prediction, STATE_METHODS),
    "matching": (matching, STATE_METHODS),
    "dlpfc_151510": (domains, DOMAIN_METHODS),
    "osmfish": (domains, DOMAIN_METHODS),
    "merfish_hypothalamus": (cell_types, ["plain", "state"]),
    "million_points": (edge_weights, ["forests"]),
}


def jobs(options: Namespace) -> list[Job]:
    """Each task with its methods."""
    return task_grid(options, {name: methods for name, (_, methods) in TASKS.items()})


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it."""
    scores, seconds = timed(lambda: TASKS[job.dataset][0](options.data, job))
    return scores | {"seconds": seconds}
