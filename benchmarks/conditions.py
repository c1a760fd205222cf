"""The tests between conditions: real interferon, and donors that are split at random."""

from argparse import Namespace
from itertools import combinations

import numpy as np
import pandas as pd

from benchmarks.runner import Job, task_grid
from benchmarks.suite import Task
from scvi_cplmix import CplMixVI

INTERFERON_GENES = r"ISG|IFI|MX\d|OAS|RSAD2|CXCL1[01]|LY6E|TNFSF10|APOBEC3A"


def _trained(task: Task, **setup: str) -> CplMixVI:
    CplMixVI.setup_anndata(task.adata, sample_key="sample", **setup)
    model = CplMixVI(task.adata, seed=task.seed)
    model.train(enable_progress_bar=False)
    return model


def _random_groups(task: Task) -> dict[str, float]:
    """The share of p-values under 0.05, over every way to halve the untreated donors."""
    obs = task.adata.obs
    task = task.on((obs["condition"] == obs["condition"].iloc[0]).to_numpy())
    model, obs = _trained(task), task.adata.obs
    first, *others = obs["donor"].unique()
    pvalues = {"differential_abundance": [], "differential_state": []}
    for half in combinations(others, len(others) // 2):
        obs["half"] = np.where(obs["donor"].isin([first, *half]), "a", "b")
        for test, found in pvalues.items():
            found.append(getattr(model, test)("half")["pvalue"].dropna())
    return {test: (pd.concat(found) < 0.05).mean() for test, found in pvalues.items()}


def _interferon(task: Task) -> dict[str, float]:
    """The largest change of state in the type that holds most CD14 monocytes."""
    model = _trained(task, state_covariate_keys="condition")
    types = model.get_cell_type_assignments()
    monocytes = types[pd.Series(task.truth).str.contains("CD14").to_numpy()].mode()[0]
    changes = model.differential_state("condition", paired_by="donor").loc[monocytes]
    leading = changes.iloc[changes["effect"].abs().argmax()]
    genes = pd.Series(leading["genes_up"].split(", "))
    return {
        "effect": abs(leading["effect"]),
        "pvalue_adj": leading["pvalue_adj"],
        "interferon_share_of_leading_genes": genes.str.match(INTERFERON_GENES).mean(),
    }


METHODS = {"random_groups": _random_groups, "interferon": _interferon}


def jobs(options: Namespace) -> list[Job]:
    """Both checks, on the one set that has replicates in two conditions."""
    return task_grid(options, {"kang_8donors": list(METHODS)})


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job."""
    return METHODS[job.method](Task.read(options.data, job))
