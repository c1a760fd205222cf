"""Doublets that hashtags have shown, and sums of real cells."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import scanpy as sc
from anndata import AnnData
from scipy import sparse
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.runner import Job, task_grid, timed
from benchmarks.suite import Task

HASHED = "hashed_cell_lines"
SUMMED = ["baron_human1", "mouse_bladder", "pbmc3k", "pbmc_facs", "zeisel2015"]
PAIRED_SHARE = 0.14


def _with_sums(task: Task) -> tuple[Task, np.ndarray]:
    """Random pairs of cells give way to their sums, which come last."""
    counts = sparse.csr_matrix(task.adata.X, dtype=np.float32)
    n_pairs = int(PAIRED_SHARE * counts.shape[0] / 2)
    order = np.random.default_rng(task.seed).permutation(counts.shape[0])
    first, second, single = np.split(order, [n_pairs, 2 * n_pairs])
    joined = sparse.csr_matrix(sparse.vstack([counts[single], counts[first] + counts[second]]))
    adata = AnnData(joined, var=task.adata.var[[]])
    return replace(task, adata=adata), np.arange(adata.n_obs) >= len(single)


def _cplmix(task: Task) -> np.ndarray:
    task.trained().annotate()
    return task.adata.obs["cplmix_doublet_score"].fillna(0).to_numpy()


def _scrublet(task: Task) -> np.ndarray:
    # The threshold changes no score, and spares Scrublet the search for one.
    sc.pp.scrublet(task.adata, threshold=0.25, use_approx_neighbors=False, random_state=task.seed)
    return task.adata.obs["doublet_score"].fillna(0).to_numpy()


METHODS = {"cplmix": _cplmix, "scrublet": _scrublet}


def jobs(options: Namespace) -> list[Job]:
    """Both methods on each data set."""
    return task_grid(options, {name: list(METHODS) for name in (HASHED, *SUMMED)})


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it."""
    task = Task.read(options.data, job)
    is_doublet = task.truth == "doublet"
    if job.dataset != HASHED:
        task, is_doublet = _with_sums(task)
    scores, seconds = timed(lambda: METHODS[job.method](task))
    return {
        "auroc": roc_auc_score(is_doublet, scores),
        "average_precision": average_precision_score(is_doublet, scores),
        "seconds": seconds,
    }
