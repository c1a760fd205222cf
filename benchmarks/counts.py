"""The model of counts: how well it predicts molecules that it was not shown."""

from argparse import Namespace
from dataclasses import replace

import anndata
import numpy as np
from scipy import sparse

from benchmarks.runner import Job, chosen, grid, timed
from benchmarks.suite import Task
from scvi_cplmix import RECIPES

DATASETS = ["baron_human1", "kang_ifnb", "mouse_bladder", "paul15"]
HIDDEN_SHARE = 0.1


def _scvi(task: Task) -> np.ndarray:
    import scvi

    scvi.settings.seed = task.seed
    scvi.model.SCVI.setup_anndata(task.adata, batch_key=task.batch_key)
    model = scvi.model.SCVI(task.adata, n_latent=20, gene_likelihood="nb")
    model.train(enable_progress_bar=False)
    return model.get_normalized_expression(n_samples=25).to_numpy()


def _ours(task: Task, **options: object) -> np.ndarray:
    return task.trained(**options).get_normalized_expression().to_numpy()


METHODS = {
    "cplmix": _ours,
    "arms_1": lambda task: _ours(task, n_arms=1),
    "frozen": lambda task: _ours(task, recipe=replace(RECIPES["default"], n_count_steps=0)),
    "scvi": _scvi,
}


def jobs(options: Namespace) -> list[Job]:
    """By default, CplMixVI on four sets."""
    present = sorted(path.stem for path in options.data.glob("*.h5ad"))
    datasets = chosen("data set", options.datasets, present, DATASETS)
    return grid(options, datasets, chosen("method", options.methods, METHODS, ["cplmix"]))


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """The log-likelihood of each hidden molecule, over that under the genes' overall shares."""
    task = Task.read(options.data, job)
    counts = task.adata[:, task.model().get_var_names()].X.toarray().astype(int)
    hidden = np.random.default_rng(0).binomial(counts, HIDDEN_SHARE)
    shown = counts - hidden
    cells, genes = shown.any(1), shown.any(0)
    shown, hidden = shown[cells][:, genes], hidden[cells][:, genes]
    adata = anndata.AnnData(sparse.csr_matrix(shown, dtype=np.float32), task.adata.obs[cells])
    shares, seconds = timed(lambda: METHODS[job.method](replace(task, adata=adata)))
    gain = (hidden * np.log(shares / (shown.sum(0) / shown.sum()))).sum() / hidden.sum()
    return {"gain": gain, "seconds": seconds}
