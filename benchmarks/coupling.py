"""With and without the coupled arms: the purity of types, and the labels of shallow queries."""

from argparse import Namespace

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.runner import Job, chosen, grid
from benchmarks.suite import NOT_UMIS, SUITE, Task, thinned
from scvi_cplmix._fitting import start
from scvi_cplmix._seeding import seeded

QUERY_SHARE = 0.2
QUERY_DEPTH = 0.1
N_VOTERS = 15
Labels = tuple[pd.Series, pd.Series]
"""Of the reference's cells and of the query's, by name."""


def _coupled(reference: Task, query: AnnData, **budget: int) -> Labels:
    model = reference.trained(budget)
    return model.get_cell_type_assignments(), model.get_cell_type_assignments(query)


def _consensus(reference: Task, query: AnnData) -> Labels:
    """The types before any coupling. A query's cell takes that of its nearest cells, by code."""
    model = reference.model()
    fitted, reader = model._fitted, model._read(None)
    with seeded(reference.seed):
        begun = start.fit_features(
            reader, reader.training_rows(), np.zeros(0, int), fitted.settings
        )
        codes = begun.sample.cells.type_features
        neighbours = start.neighbours(reader, codes)
        found = start.find_partition(reader, begun, neighbours, fitted.settings, fitted.type_rule)
    rows, cells = model._read(query).collect(np.arange(query.n_obs))
    voters = KNeighborsClassifier(N_VOTERS, metric="cosine").fit(codes, found.types)
    return (
        pd.Series(found.types, reference.adata.obs_names[begun.sample.rows]),
        pd.Series(voters.predict(cells.type_features), query.obs_names[rows]),
    )


METHODS = {
    "cplmix": _coupled,
    "one_step": lambda reference, query: _coupled(reference, query, max_steps=1),
    "consensus": _consensus,
}


def jobs(options: Namespace) -> list[Job]:
    """By default, every method on the suite's sets with UMIs."""
    datasets = chosen("data set", options.datasets, [x for x in SUITE if x not in NOT_UMIS])
    return grid(options, datasets, chosen("method", options.methods, METHODS))


def measure(options: Namespace, job: Job) -> dict[str, float]:
    """Each type stands for the commonest label of its cells in the reference."""
    task = Task.read(options.data, job)
    is_query = np.random.default_rng(job.seed).random(task.adata.n_obs) < QUERY_SHARE
    query = thinned(task.on(is_query).adata, QUERY_DEPTH)
    found = [labels.dropna() for labels in METHODS[job.method](task.on(~is_query), query)]
    truth = pd.Series(task.truth, task.adata.obs_names)
    meaning = pd.crosstab(found[0], truth[found[0].index]).idxmax(axis=1)
    purity, accuracy = (
        (meaning.reindex(labels).to_numpy() == truth[labels.index].to_numpy()).mean()
        for labels in found
    )
    return {"purity": purity, "shallow_accuracy": accuracy}
