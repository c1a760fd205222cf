"""Simulations with a known number of types, and a tenfold range in depth."""

from argparse import Namespace
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse
from scipy.stats import spearmanr

from benchmarks.cells import METHODS
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, task_grid, timed
from benchmarks.suite import Task, codes
from scvi_cplmix import datasets
from scvi_cplmix._data.simulation import Planted

SIMULATIONS: dict[str, dict[str, Any]] = {
    "one_population": {"n_types": 1, "state_strength": 0},
    "one_gradient": {"n_types": 1, "state_strength": 0.8},
    "rare_type": {"n_cells": 4000, "n_types": 6, "proportions": [19.9] * 5 + [0.5]},
    "shallow_population": {"n_types": 1, "state_strength": 0, "depth": (100, 300)},
    "25_in_50000": {"n_cells": 50_000, "n_types": 11, "proportions": [4997.5] * 10 + [25]},
    "private_type": {"n_batches": 2, "private_type": True},
    "twenty_types": {"n_cells": 4000, "n_types": 20, "hierarchy": True},
    "paper_size": {"n_cells": 22_000, "n_genes": 5000, "n_types": 120, "hierarchy": True},
}
# The number of batches, the spread of their sizes, and how evenly each holds the types.
BATCHES = {"100_uneven_donors": (100, 1.2, 0.5), "skewed_batches": (4, 0.3, 0.3)}
CEILINGS = {f"max_types_{n}": n for n in (30, 60, 120)}


def uneven_batches(n_batches: int, spread: float, evenness: float, seed: int) -> AnnData:
    """Ten types in batches that differ in size and composition, and have a real effect too."""
    planted = Planted(6000, 1000, np.ones(10), n_batches=n_batches, seed=seed)
    odds = planted.rng.dirichlet(np.full(10, evenness), n_batches).T * planted.rng.lognormal(
        0, spread, n_batches
    )
    planted.batches = np.array(
        [planted.rng.choice(n_batches, p=odds[k] / odds[k].sum()) for k in planted.types]
    )
    return AnnData(
        sparse.vstack(list(planted.blocks(np.arange(6000))), format="csr"),
        planted.obs(),
        planted.var(),
    )


def jobs(options: Namespace) -> list[Job]:
    """The default and Leiden on each simulation, and the ceilings on one."""
    methods_of = {name: ["cplmix", "leiden"] for name in (*SIMULATIONS, *BATCHES)}
    return task_grid(
        options, methods_of | {"twenty_types": list(CEILINGS), "25_in_50000": ["cplmix"]}
    )


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it. The seed draws the data too."""
    if job.dataset in BATCHES:
        adata = uneven_batches(*BATCHES[job.dataset], job.seed)
    else:
        adata = datasets.simulate(**SIMULATIONS[job.dataset], seed=job.seed)
    task = Task(adata, "batch" if adata.obs["batch"].nunique() > 1 else None, job.seed)
    if job.method == "leiden":
        labels, seconds = timed(lambda: METHODS["leiden"](task)[0])
        return score_partition(task.truth, labels) | {"seconds": seconds}
    model, seconds = timed(lambda: task.trained(max_types=CEILINGS.get(job.method)))
    scores = score_partition(task.truth, codes(model)) | {"seconds": seconds}
    if job.dataset == "one_gradient":
        scores["spearman"] = np.abs(spearmanr(model.get_state()[:, 0], adata.obs["state"])[0])
    return scores
