"""Keeps what `setup_anndata` found until a model is made, outside of the AnnData."""

import weakref

from anndata import AnnData

from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.dataset import Dataset, Layout, Schema
from scvi_cplmix._data.matrix import locate
from scvi_cplmix._messages import InputError

# By the identity of each AnnData, and only for as long as it lives.
_SETUPS: dict[int, tuple[Layout, Schema]] = {}


def forget(adata: AnnData) -> None:
    """Drop an earlier setup, so that it cannot stand in for one that fails."""
    if not isinstance(adata, AnnData):
        raise InputError(f"`adata` must be an AnnData, not {type(adata).__name__}.")
    _SETUPS.pop(id(adata), None)


def remember(
    adata: AnnData,
    layer: str | None,
    use_raw: bool,
    covariates: Covariates,
    mask_var: object,
    graph_key: str | None,
) -> None:
    """Check training data, and keep the result."""
    location = locate(adata, layer, use_raw)
    dataset, schema = Dataset.for_training(adata, location, covariates, mask_var, graph_key)
    _SETUPS[id(adata)] = dataset.layout, schema
    weakref.finalize(adata, _SETUPS.pop, id(adata), None)


def recall(adata: AnnData) -> tuple[Dataset, Schema]:
    """The last setup of this AnnData."""
    if id(adata) not in _SETUPS:
        raise InputError("Call `CplMixVI.setup_anndata` on this AnnData, or this copy, first.")
    layout, schema = _SETUPS[id(adata)]
    return Dataset(adata, layout), schema
