"""The labelled data sets, and the ways in which the benchmarks vary them."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anndata
import numpy as np
from scipy import sparse

from benchmarks import baselines
from benchmarks.runner import Job
from scvi_cplmix import CplMixVI, Recipe, TypeRule

# Sets of one tissue or one study are in the same half.
HALVES = {
    "first": "cite_pbmc10k cite_pbmc_49adt kang_8donors kang_ifnb pbmc3k pbmc4k pbmc_facs "
    "teaseq_pbmc "
    "jurkat_rare li_cell_lines mesc_2batches snare_cell_lines mouse_bladder mouse_gut",
    "second": "baron_human1 baron_human_4donors endocrinogenesis pancreas_5tech pdac_a "
    "merfish_hypothalamus "
    "mop_10x patchseq_m1 snare_cortex zeisel2015 chimera_tal1 worm_embryo paul15 cosmx_lung",
}
HALF_OF = {name: half for half, names in HALVES.items() for name in names.split()}
SUITE = sorted(HALF_OF)
WITH_BATCHES = [
    "baron_human_4donors",
    "chimera_tal1",
    "kang_8donors",
    "kang_ifnb",
    "mesc_2batches",
    "pancreas_5tech",
    "worm_embryo",
]
NOT_UMIS = [
    "cosmx_lung",
    "li_cell_lines",
    "merfish_hypothalamus",
    "mesc_2batches",
    "pancreas_5tech",
    "patchseq_m1",
]
FITTED_RULES = Path(__file__).parent / "results" / "rule.json"


def held_out_rule(dataset: str) -> TypeRule | None:
    """The rule that was fitted without this set's half of the suite, if it is in one."""
    half = HALF_OF.get(dataset.partition("@")[0])
    if half is None:
        return None
    return TypeRule(**json.loads(FITTED_RULES.read_text("utf-8"))[f"without_{half}"])


def thinned(adata: anndata.AnnData, share: float) -> anndata.AnnData:
    """With each count kept by chance. Cells that are left with none are dropped."""
    counts = sparse.csr_matrix(adata.X, dtype=np.float32, copy=True)
    counts.data = (
        np.random.default_rng(0).binomial(counts.data.astype(int), share).astype(np.float32)
    )
    counts.eliminate_zeros()
    return anndata.AnnData(counts, adata.obs, adata.var)[counts.getnnz(1) > 0].copy()


@dataclass
class Task:
    """A data set and a seed. Methods read `truth` only where their name says so."""

    adata: anndata.AnnData
    batch_key: str | None
    seed: int
    paper_epochs: int = 1
    type_rule: TypeRule | None = None

    @classmethod
    def read(cls, folder: Path, job: Job, paper_epochs: int = 1) -> "Task":
        """Load the job's file. A name such as ``pbmc3k@0.25`` keeps that share of the counts."""
        name, _, share = job.dataset.partition("@")
        adata = anndata.read_h5ad(folder / f"{name}.h5ad")
        adata = thinned(adata, float(share)) if share else adata
        batch_key = "batch" if name in WITH_BATCHES else None
        return cls(adata, batch_key, job.seed, paper_epochs, held_out_rule(name))

    def on(self, rows: np.ndarray) -> "Task":
        """The same task on some of the cells."""
        return replace(self, adata=self.adata[rows].copy())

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

    def model(self, setup: dict[str, Any] | None = None, **options: Any) -> CplMixVI:
        """An untrained model."""
        CplMixVI.setup_anndata(self.adata, batch_key=self.batch_key, **setup or {})
        recipe = replace(options.pop("recipe", Recipe()), type_rule=self.type_rule)
        return CplMixVI(self.adata, seed=self.seed, recipe=recipe, **options)

    def trained(self, budget: dict[str, int] | None = None, **options: Any) -> CplMixVI:
        """A model after training."""
        model = self.model(**options)
        model.train(enable_progress_bar=False, **budget or {})
        return model


def codes(model: CplMixVI, **options: Any) -> np.ndarray:
    """A model's labels as integers."""
    return model.get_cell_type_assignments(**options).cat.codes.to_numpy()
