"""The cell benchmark: every method goes from counts to labels on each labelled h5ad file."""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score

from benchmarks import baselines
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, chosen, grid, timed
from benchmarks.vaes import CascadeVAE, JointVAE
from scvi_cplmix import RECIPES, CplMixVI
from scvi_cplmix._features.projection import Projection
from scvi_cplmix._seeding import seeded

SUITE = [
    "baron_human1",
    "kang_ifnb",
    "merfish_hypothalamus",
    "mop_10x",
    "mouse_bladder",
    "patchseq_m1",
    "paul15",
    "pbmc4k",
    "pbmc_facs",
    "zeisel2015",
]
BATCH_KEYS = {"kang_ifnb": "batch"}


@dataclass
class Task:
    """A data set and a seed. Methods read `truth` only where their name says so."""

    adata: anndata.AnnData
    batch_key: str | None
    seed: int
    paper_epochs: int = 1

    @classmethod
    def read(cls, folder: Path, job: Job, paper_epochs: int = 1) -> "Task":
        """Load the job's file."""
        adata = anndata.read_h5ad(folder / f"{job.dataset}.h5ad")
        return cls(adata, BATCH_KEYS.get(job.dataset), job.seed, paper_epochs)

    @property
    def truth(self) -> np.ndarray:
        """The reference labels."""
        return self.adata.obs["cell_type"].to_numpy(str)

    @property
    def n_types(self) -> int:
        """The number of reference types."""
        return len(set(self.truth))

    def components(self) -> np.ndarray:
        """The principal components that the baselines cluster."""
        return baselines.principal_components(self.adata, self.batch_key, self.seed)

    def leiden(self) -> baselines.Leiden:
        """Leiden, ready to run on the principal components."""
        return baselines.Leiden(self.components(), self.seed)

    def model(self, **options: Any) -> CplMixVI:
        """An untrained model."""
        CplMixVI.setup_anndata(self.adata, batch_key=self.batch_key)
        return CplMixVI(self.adata, seed=self.seed, **options)

    def trained(self, budget: dict[str, int] | None = None, **options: Any) -> CplMixVI:
        """A model after training."""
        model = self.model(**options)
        model.train(enable_progress_bar=False, **budget or {})
        return model


def _scvi_then_leiden(task: Task) -> np.ndarray:
    latent = baselines.scvi_latent(task.adata, task.batch_key, task.seed)
    return baselines.Leiden(latent, task.seed).at()


def _shuffled(task: Task) -> np.ndarray:
    """The default on the cells in another order, which changes the start too."""
    order = np.random.default_rng(task.seed).permutation(task.adata.n_obs)
    model = replace(task, adata=task.adata[order].copy()).trained()
    return codes(model)[order.argsort()]


def _on_log_cpm(kind: type[JointVAE | CascadeVAE], task: Task) -> np.ndarray:
    """A baseline VAE on the paper recipe's input, with the same number of epochs."""
    counts = torch.tensor(task.adata[:, baselines.variable_genes(task.adata)].X.toarray()).float()
    cells = Projection(counts.shape[1]).expression(counts)
    with seeded(task.seed):
        vae = kind.for_cells(cells.shape[1], task.n_types)
        return vae.fit(cells, task.paper_epochs).infer(cells)[0].numpy()


def codes(model: CplMixVI, **options: Any) -> np.ndarray:
    """A model's labels as integers."""
    return model.get_cell_type_assignments(**options).cat.codes.to_numpy()


DEFAULT = RECIPES["default"]
METHODS: dict[str, Callable[[Task], np.ndarray | CplMixVI]] = {
    "cplmix": lambda task: task.trained(),
    "cplmix_k": lambda task: task.trained(n_types=task.n_types),
    "leiden": lambda task: task.leiden().at(),
    "leiden_k": lambda task: task.leiden().with_count(task.n_types),
    "leiden_best": lambda task: task.leiden().best(task.truth),
    "kmeans": lambda task: baselines.kmeans(task.components(), task.n_types, task.seed),
    "scvi_leiden": _scvi_then_leiden,
    "paper": lambda task: task.trained(
        {"max_epochs": task.paper_epochs}, recipe="paper", n_types=task.n_types
    ),
    "jointvae": partial(_on_log_cpm, JointVAE),
    "cascadevae": partial(_on_log_cpm, CascadeVAE),
    "one_step": lambda task: task.trained({"max_steps": 1}),
    "no_coupling": lambda task: task.trained(recipe=replace(DEFAULT, coupling_weight=0)),
    "identity_augmenter": lambda task: task.trained(recipe=replace(DEFAULT, augmenter="identity")),
    "arms_1": lambda task: task.trained(n_arms=1),
    "arms_3": lambda task: task.trained(n_arms=3),
    "arms_5": lambda task: task.trained(n_arms=5),
    "shuffled": _shuffled,
}
DEFAULT_METHODS = ["cplmix", "cplmix_k", "leiden", "leiden_k", "leiden_best", "kmeans"]


def jobs(options: Namespace) -> list[Job]:
    """By default the cell suite if the folder holds all of it, and else every h5ad file there."""
    present = sorted(path.stem for path in options.data.glob("*.h5ad"))
    if not present:
        sys.exit(f"There is no h5ad file in {options.data}.")
    datasets = chosen("data set", options.datasets, present, SUITE * (set(SUITE) <= set(present)))
    return grid(options, datasets, chosen("method", options.methods, METHODS, DEFAULT_METHODS))


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it."""
    task = Task.read(options.data, job, options.paper_epochs)
    result, seconds = timed(lambda: METHODS[job.method](task))
    labels, labelling = timed(lambda: codes(result) if isinstance(result, CplMixVI) else result)
    scores = score_partition(task.truth, labels) | {"seconds": seconds + labelling}
    if job.method == "cplmix" and "cell_class" in task.adata.obs:
        classes = task.adata.obs["cell_class"].to_numpy(str)
        coarse = codes(result, n_types=min(len(set(classes)), len(result.type_names)))
        scores["class_ari"] = adjusted_rand_score(classes, coarse)
    return scores | _against_other_seeds(labels, options.out, job)


def _against_other_seeds(labels: np.ndarray, out: Path, job: Job) -> dict[str, float]:
    """ARI with each seed that ran before. Labels are kept in a folder beside the results."""
    folder = out.with_suffix(".labels") / job.dataset / job.method
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / f"{job.seed}.npy", labels)
    return {
        f"ari_with_seed_{other.stem}": adjusted_rand_score(np.load(other), labels)
        for other in sorted(folder.glob("*.npy"))
        if other.stem != str(job.seed)
    }
