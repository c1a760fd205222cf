"""Whole jobs from counts to labels, beside scranpy, and the time of every public call."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import h5py
import matplotlib.pyplot as plt
import numpy as np

from benchmarks import baselines
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, task_grid, timed
from benchmarks.suite import Task, codes
from scvi_cplmix import CplMixVI, datasets, pl
from scvi_cplmix._data.simulation import Planted

REAL = ["baron_human1", "pbmc3k", "snare_cortex", "kang_8donors"]
ATLASES = {"atlas_10k": 10_000, "atlas_100k": 100_000, "atlas_1000k": 10**6, "taxonomy": 10**6}
FROM_DISK = ["atlas_1000k", "taxonomy"]
CALLS = {
    f"calls_{n}_cells_{k}_types_{b}_batches": (n, k, b)
    for n, k, b in [
        (2000, 10, 2),
        (20_000, 10, 2),
        (200_000, 10, 2),
        (200_000, 200, 2),
        (200_000, 10, 2000),
    ]
}
N_RARE = 100
DEPTH = 500, 5000
REFUSED = {"get_anndata_manager", "get_from_registry"}
METHODS: dict[str, Callable[[Task], np.ndarray]] = {
    "cplmix": lambda task: codes(task.trained()),
    "scranpy": lambda task: baselines.scranpy_clusters(task.adata),
}


def plant(name: str) -> Planted:
    """20 types, one of them of 100 cells. The taxonomy has 1,000, whose sizes fall to 50."""
    n_cells = ATLASES[name]
    if name != "taxonomy":
        return Planted(n_cells, 2000, [(n_cells - N_RARE) / 19] * 19 + [N_RARE], depth=DEPTH)
    shares = np.random.default_rng(0).permutation(np.arange(1, 1001) ** -1.226)
    return Planted(n_cells, 2000, shares, hierarchy=True, depth=DEPTH)


def write_atlas(path: Path, planted: Planted) -> None:
    """An h5ad of 2,000 genes that is sorted by type."""
    n_cells = len(planted.types)
    order = np.argsort(planted.types, kind="stable")
    obs = planted.obs().iloc[order]
    anndata.AnnData(obs=obs, var=planted.var()).write_h5ad(staged := path.with_suffix(".staged"))
    with h5py.File(staged, "a") as file:
        # AnnData's own `append` reads all that it has written so far.
        file.pop("X", None)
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


def jobs(options: Namespace) -> list[Job]:
    """Each job with the methods that it is compared with."""
    methods_of = {name: ["cplmix", "scranpy"] for name in (*REAL, *ATLASES)}
    selected = task_grid(options, methods_of | {name: ["cplmix"] for name in (*FROM_DISK, *CALLS)})
    for name in {job.dataset for job in selected} & set(ATLASES):
        if not _atlas_path(options, name).exists():
            write_atlas(_atlas_path(options, name), plant(name))
    return selected


def _atlas_path(options: Namespace, name: str) -> Path:
    return options.out.with_name(f"{name}.h5ad")


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and time it."""
    if job.dataset in CALLS:
        return _time_calls(*CALLS[job.dataset])
    path = (
        _atlas_path(options, job.dataset)
        if job.dataset in ATLASES
        else options.data / f"{job.dataset}.h5ad"
    )
    task = Task(anndata.read_h5ad(path, "r" if job.dataset in FROM_DISK else None), None, job.seed)
    if job.method == "scranpy":
        baselines.scranpy_clusters(task.adata[:500])  # it imports some of itself late
    labels, seconds = timed(partial(METHODS[job.method], task))
    scores = score_partition(task.truth, labels) | {"seconds": seconds}
    if job.dataset.startswith("atlas"):
        rare = task.truth == "type 19"
        found = labels == np.bincount(labels[rare]).argmax()
        scores["rare_f1"] = 2 * (rare & found).sum() / (rare.sum() + found.sum())
    return scores


def _time_calls(n_cells: int, n_types: int, n_batches: int) -> dict[str, float]:
    adata = datasets.simulate(
        n_cells, 500, n_types, n_batches=n_batches, type_strength=1.5, depth=(500, 2000)
    )
    adata.obs["sample"] = (sample := np.arange(n_cells) % 8).astype(str)
    adata.obs["condition"] = np.where(sample < 4, "control", "treated")
    seconds = {
        "import": timed(
            lambda: subprocess.run(
                [sys.executable, "-c", "from scvi_cplmix import CplMixVI"], check=True
            )
        )[1]
    }
    seconds["setup_anndata"] = timed(
        lambda: CplMixVI.setup_anndata(adata, batch_key="batch", sample_key="sample")
    )[1]
    model = CplMixVI(adata)
    with TemporaryDirectory() as folder:
        for name, call in _calls(model, folder).items():
            seconds[name] = timed(call)[1]
            plt.close("all")
    return seconds


def _calls(model: CplMixVI, folder: str) -> dict[str, Callable[[], object]]:
    arguments: dict[str, tuple[object, ...]] = {
        "train": (),
        **dict.fromkeys(
            sorted({name for name in vars(CplMixVI) if name.startswith("get_")} - REFUSED), ()
        ),
        **dict.fromkeys(("get_state_genes", "get_state_traversal", "get_state_expression"), ("0",)),
        "get_marginal_ll": (None, range(1000)),
        "get_pair_distances": ([[0, 1]],),
        **dict.fromkeys(("annotate", "predict", "posterior_predictive_sample"), ()),
        **dict.fromkeys(("differential_abundance", "differential_state"), ("condition",)),
        "save": (folder, None, True),
        "load": (folder, model.adata),
    }
    plots = dict.fromkeys(pl.__all__, ()) | {
        "compare": ("cell_type",),
        "states": ("0",),
        "traversal": ("0",),
        "changes": ("condition",),
    }
    return (
        {name: partial(getattr(model, name), *given) for name, given in arguments.items()}
        | {
            f"pl.{name}": partial(getattr(pl, name), model, *given, show=False)
            for name, given in plots.items()
        }
        | {
            "differential_expression": partial(
                model.differential_expression, groupby="condition", cell_type="0"
            ),
            "name_types": partial(model.name_types, {"A": ["gene0", "gene1"]}),
            "split_type": lambda: model.split_type(model.type_names[0], 2),
        }
    )
