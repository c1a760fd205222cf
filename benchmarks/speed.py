"""Whole jobs from counts to labels: their time, their stages and how they scale."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import anndata
import h5py
import numpy as np

from benchmarks.cells import METHODS, Task, codes
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, task_grid, timed
from scvi_cplmix import CplMixVI, datasets
from scvi_cplmix._data.simulation import Planted
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.catalogue import Catalogue
from scvi_cplmix._train.schedule import Schedule

REAL = ["baron_human1", "pbmc_facs", "mop_10x"]
ON_DISK = {f"disk_{n // 1000}k": n for n in (20_000, 100_000, 200_000, 1_000_000)}
BASE = {"n_cells": 5000, "n_genes": 2000, "n_types": 20, "hierarchy": True}
IN_MEMORY: dict[str, dict[str, Any]] = {
    "paper_size": BASE | {"n_cells": 22_000, "n_genes": 5000, "n_types": 115},
    "base": BASE,
    "genes_500": BASE | {"n_genes": 500},
    "genes_20000": BASE | {"n_genes": 20_000},
    "types_5": BASE | {"n_types": 5},
    "types_80": BASE | {"n_types": 80},
}
ARMS = {"cplmix": 2, "arms_1": 1, "arms_5": 5}
DISK_SHARES = [0.999 / 19] * 19 + [0.001]
STAGES = {
    "setup": (CplMixVI, "setup_anndata"),
    "features": (CellReader, "fit"),
    "start": (Schedule, "__init__"),
    "revision": (Schedule, "revise"),
    "catalogue": (Catalogue, "compile"),
    "labelling": (CplMixVI, "get_cell_type_assignments"),
}


def write_atlas(path: Path, n_cells: int) -> None:
    """An h5ad of 2,000 genes and 20 types, one of them at 0.1%, that is sorted by type."""
    planted = Planted(n_cells, 2000, DISK_SHARES, depth=(500, 5000))
    order = np.argsort(planted.types, kind="stable")
    obs = planted.obs().iloc[order]
    anndata.AnnData(obs=obs, var=planted.var()).write_h5ad(staged := path.with_suffix(".staged"))
    with h5py.File(staged, "a") as file:
        # AnnData's own `append` reads all that it has written so far.
        matrix = file.create_group("X")
        matrix.attrs.update(
            {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": (n_cells, 2000)}
        )
        for name, dtype in (("data", "f4"), ("indices", "i4")):
            matrix.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(2**18,))
        lengths = [[0]]
        for block in planted.blocks(order):
            lengths.append(np.diff(block.indptr))
            for name in ("data", "indices"):
                matrix[name].resize((len(matrix[name]) + block.nnz,))
                matrix[name][-block.nnz :] = getattr(block, name)
        matrix["indptr"] = np.concatenate(lengths).cumsum()
    staged.replace(path)


@contextmanager
def stage_seconds() -> Iterator[Counter[str]]:
    """Add up the time that each stage of the model takes."""
    seconds: Counter[str] = Counter()

    def clocked(stage: str, function: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result, taken = timed(lambda: function(*args, **kwargs))
            seconds[f"{stage}_seconds"] += taken
            return result

        return wrapper

    with ExitStack() as stack:
        for stage, (owner, name) in STAGES.items():
            stack.enter_context(patch.object(owner, name, clocked(stage, getattr(owner, name))))
        yield seconds


def jobs(options: Namespace) -> list[Job]:
    """Each job with the methods that it is compared with."""
    methods_of = {name: ["cplmix", "scvi_leiden"] for name in REAL}
    methods_of |= {name: ["cplmix"] for name in (*IN_MEMORY, *ON_DISK)}
    methods_of |= {"base": list(ARMS), "disk_100k": ["cplmix", "leiden"]}
    selected = task_grid(options, methods_of)
    for name in {job.dataset for job in selected} & set(ON_DISK):
        if not _atlas_path(options, name).exists():
            write_atlas(_atlas_path(options, name), ON_DISK[name])
    return selected


def _atlas_path(options: Namespace, name: str) -> Path:
    return options.out.with_name(f"{name}.h5ad")


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and time it."""
    if job.dataset in REAL:
        task = Task.read(options.data, job)
    elif job.dataset in IN_MEMORY:
        task = Task(datasets.simulate(**IN_MEMORY[job.dataset]), None, job.seed)
    else:
        mode = "r" if job.method in ARMS else None
        task = Task(anndata.read_h5ad(_atlas_path(options, job.dataset), mode), None, job.seed)
    if job.method not in ARMS:
        labels, seconds = timed(lambda: METHODS[job.method](task))
        return score_partition(task.truth, labels) | {"seconds": seconds}
    with stage_seconds() as stages:
        model, training = timed(lambda: task.trained(n_arms=ARMS[job.method]))
        labels = codes(model)
    scores = score_partition(task.truth, labels) | stages
    scores["seconds"] = training + stages["labelling_seconds"]
    scores["steps_seconds"] = scores["seconds"] - stages.total()
    if job.dataset in ON_DISK:
        rare = task.truth == "type 19"
        found = labels == np.bincount(labels[rare]).argmax()
        scores["rare_f1"] = 2 * (rare & found).sum() / (rare.sum() + found.sum())
        query = anndata.read_h5ad(_atlas_path(options, job.dataset), "r")
        scores["new_cells_per_second"] = query.n_obs / timed(lambda: codes(model, adata=query))[1]
    return scores
