"""A second modality, beside RNA alone, weighted nearest neighbours and totalVI."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np
import scanpy as sc
from anndata import AnnData
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import scale

from benchmarks import baselines
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, task_grid, timed
from benchmarks.suite import Task, codes
from scvi_cplmix import CplMixVI

SECOND = {
    "cite_pbmc10k": ("protein", "protein"),
    "cite_pbmc_49adt": ("protein", "protein"),
    "teaseq_pbmc": ("protein", "protein"),
    "snare_cell_lines": ("atac", "continuous"),
    "snare_cortex": ("atac", "peaks"),
    "patchseq_m1": ("ephys", "continuous"),
}
"""Each set's key in `obsm`, and its kind."""
N_COMPONENTS = 30


def _joint(task: Task, key: str, kind: str) -> CplMixVI:
    return task.trained(setup={"modality_keys": {key: kind}})


def _shuffled(task: Task, key: str, kind: str) -> np.ndarray:
    order = np.random.default_rng(task.seed).permutation(task.adata.n_obs)
    values = task.adata[order].obsm[key]
    task.adata.obsm[key] = values.copy() if sparse.issparse(values) else np.array(values)
    return codes(_joint(task, key, kind))


def _components(values: sparse.spmatrix | np.ndarray, kind: str) -> np.ndarray:
    """The usual embedding: LSI less its first axis, or the components of CLR or z-scores."""
    if kind == "peaks":
        weighted = TfidfTransformer().fit_transform(values)
        return TruncatedSVD(N_COMPONENTS + 1, random_state=0).fit_transform(weighted)[:, 1:]
    values = np.asarray(values.toarray() if sparse.issparse(values) else values, float)
    if kind == "protein":
        values = np.log1p(values) - np.log1p(values).mean(1, keepdims=True)
    n_comps = min(N_COMPONENTS, values.shape[1] - 1)
    return sc.pp.pca(np.nan_to_num(scale(values)), n_comps=n_comps)


def _weighted_neighbours(task: Task, key: str, kind: str) -> np.ndarray:
    import muon

    parts = {"rna": task.components(), "second": _components(task.adata.obsm[key], kind)}
    mdata = muon.MuData({name: baselines.Leiden(x, task.seed).cells for name, x in parts.items()})
    muon.pp.neighbors(mdata, random_state=task.seed)
    leiden = baselines.Leiden(parts["rna"], task.seed)
    leiden.cells.obsp["connectivities"] = mdata.obsp["connectivities"]
    return leiden.at()


def _totalvi(task: Task, key: str, kind: str) -> np.ndarray:
    import scvi

    scvi.settings.seed = task.seed
    subset = task.adata[:, baselines.variable_genes(task.adata)].copy()
    scvi.model.TOTALVI.setup_anndata(subset, protein_expression_obsm_key=key)
    model = scvi.model.TOTALVI(subset)
    model.train(enable_progress_bar=False)
    return baselines.Leiden(model.get_latent_representation(), task.seed).at()


def _second_alone(task: Task, key: str, kind: str) -> dict[str, float]:
    """How often the second modality alone gives a held-out cell the type that its RNA gives."""
    is_held_out = np.random.default_rng(task.seed).random(task.adata.n_obs) < 0.2
    model, query = _joint(task.on(~is_held_out), key, kind), task.on(is_held_out).adata
    by_second = codes(model, adata=AnnData(obs=query.obs, obsm={key: query.obsm.pop(key)}))
    return {"agreement": (by_second == codes(model, adata=query)).mean()}


METHODS: dict[str, Callable[[Task, str, str], np.ndarray]] = {
    "joint": lambda *arguments: codes(_joint(*arguments)),
    "rna_only": lambda task, *_: codes(task.trained()),
    "shuffled": _shuffled,
    "wnn_leiden": _weighted_neighbours,
    "totalvi_leiden": _totalvi,
}


def jobs(options: Namespace) -> list[Job]:
    """Each data set with its methods."""
    common = ["joint", "rna_only", "shuffled", "second_alone", "wnn_leiden"]
    return task_grid(
        options,
        {name: common + ["totalvi_leiden"] * ("protein" in pair) for name, pair in SECOND.items()},
    )


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it."""
    task = Task.read(options.data, job)
    if job.method == "second_alone":
        return _second_alone(task, *SECOND[job.dataset])
    labels, seconds = timed(partial(METHODS[job.method], task, *SECOND[job.dataset]))
    return score_partition(task.truth, labels) | {"seconds": seconds}
