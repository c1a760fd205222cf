"""Reads the labels that the user already has for some cells."""

import numpy as np
import pandas as pd
from anndata import AnnData

from scvi_cplmix._config import MAX_TYPES
from scvi_cplmix._data.covariates import obs_column
from scvi_cplmix._messages import InputError

NO_LABEL = ("", "nan", "<NA>", "None")


def read_labels(adata: AnnData, key: str, unlabeled: str | None) -> pd.Categorical:
    """The column as text, with a missing value for each unlabelled cell."""
    stored = pd.Categorical(obs_column(adata, key))
    names = [as_text(level) for level in stored.categories]
    names = [None if name.strip() in NO_LABEL or name == unlabeled else name for name in names]  # type: ignore[misc]
    labels = pd.Categorical(np.array([*names, None], object)[stored.codes])
    if len(labels.categories) > MAX_TYPES:
        raise InputError(
            f"adata.obs[{key!r}] has {len(labels.categories):,} labels, and the limit is "
            f"{MAX_TYPES:,}."
        )
    return labels


def as_text(label: object) -> str:
    """A missing value turns a column of whole numbers into floats, so 3.0 is "3"."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)
