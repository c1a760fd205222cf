"""What analysts use to carry labels to new cells. Each gives labels and their probabilities."""

import sys
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading

from benchmarks.baselines import variable_genes
from benchmarks.suite import Task


def _logged(adata: AnnData) -> AnnData:
    logged = AnnData(adata.X.astype(np.float32), var=adata.var[[]])
    sc.pp.normalize_total(logged, target_sum=1e4)
    sc.pp.log1p(logged)
    return logged


def logistic(reference: Task, query: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's logistic regression on the log-normalised variable genes."""
    genes = variable_genes(reference.adata)
    known, new = (_logged(adata).X[:, genes] for adata in (reference.adata, query))
    model = LogisticRegression(max_iter=300).fit(known, reference.truth)
    return model.predict(new), model.predict_proba(new).max(1)


def _multinomial(multi_class: str, **options: Any) -> LogisticRegression:
    return LogisticRegression(**options)


def celltypist(reference: Task, query: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """CellTypist, trained on the variable genes with its defaults."""
    import celltypist

    known = _logged(reference.adata)[:, variable_genes(reference.adata)].copy()
    # It passes `multi_class`, which scikit-learn has dropped.
    with patch.object(sys.modules["celltypist.train"], "LogisticRegression", _multinomial):
        model = celltypist.train(known, reference.truth, check_expression=False, max_iter=200)
    result = celltypist.annotate(_logged(query), model)
    return result.predicted_labels["predicted_labels"].to_numpy(str), result.probability_matrix.max(
        axis=1
    ).to_numpy()


def scanvi(reference: Task, query: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """scVI, then scANVI, then scArches on the query, with the epochs of scvi-tools' tutorial."""
    import scvi

    scvi.settings.seed, genes = reference.seed, variable_genes(reference.adata)
    known, new = reference.adata[:, genes].copy(), query[:, genes].copy()
    new.obs["cell_type"] = "unlabelled"
    scvi.model.SCVI.setup_anndata(known, batch_key=reference.batch_key)
    base = scvi.model.SCVI(
        known,
        n_layers=2,
        use_layer_norm="both",
        use_batch_norm="none",
        encode_covariates=True,
        dropout_rate=0.2,
    )
    base.train(enable_progress_bar=False)
    model = scvi.model.SCANVI.from_scvi_model(base, "unlabelled", labels_key="cell_type")
    model.train(20, n_samples_per_label=100, enable_progress_bar=False)
    mapped = scvi.model.SCANVI.load_query_data(new, model)
    mapped.train(100, plan_kwargs={"weight_decay": 0.0}, enable_progress_bar=False)
    probabilities = mapped.predict(soft=True)
    return probabilities.idxmax(axis=1).to_numpy(str), probabilities.max(axis=1).to_numpy()


def label_spreading(task: Task, given: pd.Series) -> np.ndarray:
    """scikit-learn's label spreading on scanpy's graph of the baselines' components."""
    graph, labels = task.leiden().cells.obsp["connectivities"], pd.Categorical(given)
    model = LabelSpreading(lambda *_: graph, alpha=0.9, max_iter=100)
    found = model.fit(np.zeros((len(labels), 1)), labels.codes).transduction_
    return labels.categories[found].to_numpy(str)
