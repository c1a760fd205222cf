"""Checks training data, and keeps the result outside of the AnnData until a model is made."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from scvi_cplmix._config import MIN_CELLS, one_of
from scvi_cplmix._data import gene_choice, modalities, mudata
from scvi_cplmix._data.covariates import Covariates, categories
from scvi_cplmix._data.dataset import Dataset, Layout
from scvi_cplmix._data.graph import read_graph
from scvi_cplmix._data.known_labels import as_text, read_labels
from scvi_cplmix._data.matrix import Location, locate, locations
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._data.survey import Survey, WrongMatrixError, survey
from scvi_cplmix._data.units import STATED_UNITS
from scvi_cplmix._messages import InputError, logger

CELLS_FOR_GENE_CHOICE = 20_000

# By the identity of each AnnData, and only for as long as it lives.
_SETUPS: dict[int, tuple[Layout, Schema]] = {}


def forget(data: AnnData | MuData) -> None:
    """Drop an earlier setup, so that it cannot stand in for one that fails."""
    _SETUPS.pop(id(data), None)


def recall(data: AnnData | MuData) -> tuple[Dataset, Schema]:
    """The last setup of this object."""
    if id(data) not in _SETUPS:
        method = (
            "setup_mudata` on this MuData"
            if isinstance(data, MuData)
            else "setup_anndata` on this AnnData"
        )
        raise InputError(f"Call `CplMixVI.{method}, or this copy, first.")
    layout, schema = _SETUPS[id(data)]
    return Dataset(schema.as_anndata(data), layout, data), schema


def remember_mudata(
    mdata: MuData,
    rna_key: str | None,
    modality_keys: Mapping[str, str] | None,
    layer: str | None,
    set_up: Callable[..., None],
) -> None:
    """Check a MuData by passing it, as one AnnData, to `set_up`."""
    forget(mdata)
    rna_key, kinds = mudata.kinds_of(mdata, rna_key, modality_keys)
    locate(mdata.mod[rna_key], layer, use_raw=False)
    adata = mudata.as_anndata(
        mdata, rna_key, layer, kinds, [key for key in kinds if kinds[key] == "peaks"]
    )
    set_up(adata, layer=layer, modality_keys=kinds)
    layout, schema = _SETUPS[id(adata)]
    _keep(mdata, layout, replace(schema, rna_key=rna_key))


def _keep(data: AnnData | MuData, layout: Layout, schema: Schema) -> None:
    _SETUPS[id(data)] = layout, schema
    weakref.finalize(data, _SETUPS.pop, id(data), None)


def remember(
    adata: AnnData,
    covariates: Covariates,
    *,
    layer: str | None,
    use_raw: bool,
    units: str | None,
    mask_var: object,
    graph_key: str | None,
    modality_keys: Mapping[str, str] | None,
    sample_key: str | None,
    labels_key: str | None,
    unlabeled_category: object,
) -> None:
    """Check training data, and settle what the model will expect from then on."""
    one_of("units", units, (None, *STATED_UNITS))
    location = locate(adata, layer, use_raw)
    if adata.n_obs < MIN_CELLS:
        raise InputError(f"The model needs at least {MIN_CELLS} cells, not {adata.n_obs}.")
    unlabeled = None if unlabeled_category is None else as_text(unlabeled_category)
    if labels_key is not None:
        read_labels(adata, labels_key, unlabeled)
    elif unlabeled is not None:
        raise InputError("`unlabeled_category` needs a `labels_key`.")
    if sample_key is not None:
        categories(adata, sample_key)
    design, batches = covariates.design(adata), covariates.batches(adata)
    graph = None if graph_key is None else read_graph(adata, graph_key)
    measured = modalities.for_training(adata, location, modality_keys)
    try:
        found = survey(adata, location, units, batches)
    except WrongMatrixError as error:
        raise InputError(f"{error} {_way_out(adata, location, str(error))}") from None
    layout = Layout(found, covariates, design, batches, graph_key, graph, measured)
    dataset = Dataset(adata, layout)
    layout.columns = _chosen_genes(dataset, mask_var)
    _tell(found, len(layout.columns), adata.n_obs - len(dataset.distinct_rows))
    genes = found.genes.take(layout.columns)
    schema = Schema(
        layer=location.layer,
        use_raw=location.use_raw,
        units=units,
        genes=list(genes.names),
        gene_ids=list(genes.ids),
        gene_symbols=list(genes.symbols),
        covariates=covariates,
        graph_key=graph_key,
        sample_key=sample_key,
        labels_key=labels_key,
        unlabeled_category=unlabeled,
        has_edges=graph is not None and graph.nnz > 0,
        modalities={key: part.kind for key, part in measured.items()},
        modality_features={key: part.names for key, part in measured.items()},
        rna_key="rna",
        are_counts=found.units.are_counts,
        n_cells=len(dataset.distinct_rows),
    )
    _keep(adata, layout, schema)


def _chosen_genes(dataset: Dataset, mask_var: object) -> np.ndarray:
    if len(dataset.distinct_rows) < MIN_CELLS:
        raise InputError(
            f"The model needs at least {MIN_CELLS} cells that differ, and all but "
            f"{len(dataset.distinct_rows)} of these are copies."
        )
    mask = gene_choice.user_mask(dataset.adata, mask_var, dataset.genes)
    if (
        mask is None
        and (is_detected := dataset.layout.survey.n_detected > 0).sum() <= gene_choice.N_CHOSEN
    ):
        mask = is_detected
    elif mask is None:
        sample = dataset.sample_rows(CELLS_FOR_GENE_CHOICE)
        mask = gene_choice.most_variable(sparse.vstack([c for _, c in dataset.all_genes(sample)]))
    gene_choice.check_chosen(dataset.genes, mask)
    return np.flatnonzero(mask)


def _tell(found: Survey, n_chosen: int, n_copies: int) -> None:
    message = (
        f"{found.location} is taken for {found.units.description}. "
        f"Using {n_chosen:,} of its {len(found.genes.names):,} genes."
    )
    if others := Counter(np.delete(found.kinds, found.gene_columns)):
        counted = ", ".join(f"{kind}: {n:,}" for kind, n in others.items())
        message += f" Left out, since adata.var says that they are not genes: {counted}."
    if n_copies:
        message += f" {n_copies:,} cells are copies of others, and count once in training."
    logger.info(message)


def _way_out(adata: AnnData, refused: Location, reason: str) -> str:
    """Advice that names the other matrices of `adata` that would do."""
    advice = []
    for location in locations(adata):
        with suppress(InputError):
            if location != refused:
                holds = survey(adata, location).units.description.partition(",")[0]
                advice.append(f"{location} holds {holds}: pass `{location.as_argument()}`.")
    or_state = " If you know what the values are, pass `units`." * ("turned back" in reason)
    return (
        " ".join(advice) or "Load the counts again, and keep a copy of them in a layer."
    ) + or_state
