"""Known labels and new cells: transfer, calibration, withheld types, and a few labels."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks import annotators
from benchmarks.metrics import score_partition
from benchmarks.runner import Job, task_grid, timed
from benchmarks.suite import SUITE, WITH_BATCHES, Task, codes, thinned

MIN_WITHHELD, N_WITHHELD = 30, 3
LABELS_PER_TYPE = 5
N_BINS = 10
THINNED_SHARE, N_PANEL_GENES = 0.1, 300
Labeller = Callable[[AnnData], tuple[np.ndarray, np.ndarray]]
"""From a query to its labels and their probabilities."""


def _folds(task: Task) -> Iterator[tuple[Task, Task]]:
    """Each batch in turn as the query, and the others as the reference."""
    batches = task.adata.obs[task.batch_key]
    for batch in batches.unique():
        yield task.on((batches != batch).to_numpy()), task.on((batches == batch).to_numpy())


def _annotated(reference: Task, query: AnnData) -> pd.DataFrame:
    reference.trained(setup={"labels_key": "cell_type"}).annotate(query)
    return query.obs


def _cplmix(reference: Task) -> Labeller:
    model = reference.trained(setup={"labels_key": "cell_type"})

    def label(query: AnnData) -> tuple[np.ndarray, np.ndarray]:
        model.annotate(query)
        obs = query.obs
        return obs["cplmix"].to_numpy(str), obs["cplmix_probability"].fillna(0).to_numpy()

    return label


def _retrained(peer: Callable[[Task, AnnData], Any], reference: Task) -> Labeller:
    """A peer that learns anew from the genes of each query."""
    return lambda query: peer(
        replace(reference, adata=reference.adata[:, query.var_names].copy()), query
    )


def _panel(query: AnnData, seed: int) -> AnnData:
    genes = np.random.default_rng(seed).choice(query.n_vars, N_PANEL_GENES, replace=False)
    return query[:, np.sort(genes)].copy()


def calibration_error(stated: np.ndarray, is_right: np.ndarray) -> float:
    """The mean gap between stated probability and accuracy, over ten bins of equal width."""
    bins = (stated * N_BINS).astype(int).clip(max=N_BINS - 1)
    return float(np.abs(np.bincount(bins, stated - is_right)).sum() / len(stated))


def _macro_f1(truth: np.ndarray, found: np.ndarray) -> float:
    return f1_score(truth, found, labels=np.unique(truth), average="macro", zero_division=0)


def _transfer(learn: Callable[[Task], Labeller], task: Task) -> dict[str, float]:
    """Scores over all cells, each labelled while its batch was held out."""
    parts = defaultdict(list)
    for reference, query in _folds(task):
        label = learn(reference)
        forms = {
            "": query.adata,
            "thinned_": thinned(query.adata, THINNED_SHARE),
            "panel_": _panel(query.adata, task.seed),
        }
        for form, cells in forms.items():
            parts[form].append((cells.obs["cell_type"].to_numpy(str), *label(cells)))
    scores = {}
    for form, folds in parts.items():
        truth, found, stated = map(np.concatenate, zip(*folds, strict=True))
        scores[f"{form}accuracy"] = (truth == found).mean()
        scores[f"{form}macro_f1"] = _macro_f1(truth, found)
        scores[f"{form}calibration_error"] = calibration_error(stated, truth == found)
    return scores


def _withheld(task: Task) -> dict[str, float]:
    """For each query, take up to three of its types out of the reference, one at a time."""
    rows, rng = [], np.random.default_rng(task.seed)
    for reference, query in _folds(task):
        sizes = pd.Series(query.truth).value_counts()
        for name in rng.permutation(sizes.index[sizes >= MIN_WITHHELD])[:N_WITHHELD]:
            rest = reference.on(reference.truth != name)
            obs, is_new = _annotated(rest, query.adata), query.truth == name
            is_known = np.isin(query.truth, rest.truth)
            auroc = roc_auc_score(
                is_new[is_new | is_known], obs["cplmix_novelty"][is_new | is_known]
            )
            rows.append(
                (
                    obs["cplmix_unknown"][is_new].mean(),
                    obs["cplmix_unknown"][is_known].mean(),
                    auroc,
                )
            )
    return dict(
        zip(("withheld_unknown", "known_unknown", "novelty_auroc"), np.mean(rows, 0), strict=True)
    )


def _few_labels(task: Task, method: str) -> dict[str, float]:
    """Five labels for each type. Only the other cells are scored."""
    shuffled = pd.Series(task.truth).sample(frac=1, random_state=task.seed)
    is_given = (shuffled.groupby(shuffled).cumcount() < LABELS_PER_TYPE).sort_index().to_numpy()
    task.adata.obs["given"] = pd.Series(task.truth).where(is_given).to_numpy()
    truth = task.truth[~is_given]
    if method == "no_labels":
        return {
            "few_macro_f1": score_partition(truth, codes(task.trained())[~is_given])["macro_f1"]
        }
    if method == "spreading":
        found = annotators.label_spreading(task, task.adata.obs["given"])
    else:
        found = (
            task.trained(setup={"labels_key": "given"}).get_cell_type_assignments().to_numpy(str)
        )
    return {"few_macro_f1": _macro_f1(truth, found[~is_given])}


def _resampled(task: Task) -> dict[str, float]:
    """Without labels, against whether a run on resampled cells gives a held-out cell its type."""
    rng = np.random.default_rng(task.seed)
    held_out, *parts = np.split(rng.permutation(task.adata.n_obs), [task.adata.n_obs // 5])
    query = task.on(np.sort(held_out)).adata
    for run, key in enumerate(("first", "second")):
        rows = np.sort(rng.permutation(parts[0])[: round(0.9 * len(parts[0]))])
        replace(task.on(rows), seed=run).trained().annotate(query, key)
    obs = query.obs.dropna(subset=["first", "second"])
    counterpart = pd.crosstab(obs["second"], obs["first"]).idxmax(axis=1)
    is_same = counterpart.reindex(obs["second"]).to_numpy(str) == obs["first"].to_numpy(str)
    return {"calibration_error": calibration_error(obs["first_probability"].to_numpy(), is_same)}


TRANSFERS: dict[str, Callable[[Task], Labeller]] = {
    "cplmix": _cplmix,
    "logistic": partial(_retrained, annotators.logistic),
    "celltypist": partial(_retrained, annotators.celltypist),
    "scanvi": partial(_retrained, annotators.scanvi),
}
FEW = ["few_labels", "no_labels", "spreading"]
METHODS = {name: partial(_transfer, learn) for name, learn in TRANSFERS.items()}
METHODS |= {name: partial(_few_labels, method=name) for name in FEW}
METHODS |= {"withheld": _withheld, "resampled": _resampled}


def jobs(options: Namespace) -> list[Job]:
    """Each data set with its methods. scANVI is slow, so it gets the two smallest."""
    methods_of = {name: [*FEW, "resampled"] for name in SUITE}
    for name in WITH_BATCHES:
        methods_of[name] += ["cplmix", "logistic", "celltypist", "withheld"]
    for name in ("mesc_2batches", "pancreas_5tech"):
        methods_of[name].append("scanvi")
    return task_grid(options, methods_of)


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Run one job and score it."""
    task = Task.read(options.data, job)
    scores, seconds = timed(lambda: METHODS[job.method](task))
    return scores | {"seconds": seconds}
