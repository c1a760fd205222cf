"""Checks training data, and keeps the result outside of the AnnData until a model is made."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from scvi_cplmix._config import MIN_CELLS, one_of
from scvi_cplmix._data import gene_choice, modalities, roles
from scvi_cplmix._data.covariates import Covariates, Keys, categories
from scvi_cplmix._data.dataset import Dataset, Layout
from scvi_cplmix._data.graph import read_graph
from scvi_cplmix._data.known_labels import as_text, check_labels
from scvi_cplmix._data.matrix import Location, locate, locations
from scvi_cplmix._data.mudata import MuSource, warn_of_removed_cells
from scvi_cplmix._data.schema import Schema, require_anndata
from scvi_cplmix._data.source import Source
from scvi_cplmix._data.survey import WrongMatrixError, survey
from scvi_cplmix._data.units import STATED_UNITS
from scvi_cplmix._messages import InputError, examples, logger

CELLS_FOR_GENE_CHOICE = 20_000

# By the identity of each AnnData, and only for as long as it lives.
_SETUPS: dict[int, tuple[Layout, Schema]] = {}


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
    return Dataset(schema.source(data, schema.rna_key, schema.modalities), layout), schema


def remember_anndata(adata: AnnData, layer: str | None, use_raw: bool, **options: Any) -> None:
    """Check an AnnData for training."""
    require_anndata(adata)
    _SETUPS.pop(id(adata), None)  # an earlier setup must not stand in for one that fails
    modalities.require_mapping(options["modality_keys"])
    _remember(Source(adata, locate(adata, layer, use_raw)), "rna", **options)


def remember_mudata(
    mdata: MuData,
    rna_key: str | None,
    modality_keys: Mapping[str, str] | None,
    layer: str | None,
    use_raw: bool = False,
    **options: Any,
) -> None:
    """Check a MuData for training."""
    _SETUPS.pop(id(mdata), None)
    modalities.require_mapping(modality_keys)
    rna_key, kinds = roles.for_training(mdata, rna_key, modality_keys)
    source = MuSource(mdata, locate(mdata.mod[rna_key], layer, use_raw), rna_key, kinds)
    source.require_aligned()
    warn_of_removed_cells(mdata)
    _remember(source, rna_key, modality_keys=kinds, **options)


def _remember(
    source: Source,
    rna_key: str,
    *,
    modality_keys: Mapping[str, str] | None,
    batch_key: str | None = None,
    categorical_covariate_keys: Keys = None,
    continuous_covariate_keys: Keys = None,
    state_covariate_keys: Keys = None,
    units: str | None = None,
    mask_var: object = None,
    graph_key: str | None = None,
    sample_key: str | None = None,
    labels_key: str | None = None,
    unlabeled_category: object = None,
) -> None:
    """Check training data, and settle what the model will expect from then on."""
    location, n_cells = source.location, len(source.names)
    covariates = Covariates.learn(
        source,
        batch_key,
        categorical_covariate_keys,
        continuous_covariate_keys,
        state_covariate_keys,
    )
    one_of("units", units, (None, *STATED_UNITS))
    if n_cells < MIN_CELLS:
        raise InputError(f"The model needs at least {MIN_CELLS} cells, not {n_cells}.")
    unlabeled = None if unlabeled_category is None else as_text(unlabeled_category)
    if labels_key is not None:
        check_labels(source, labels_key, unlabeled)
    elif unlabeled is not None:
        raise InputError("`unlabeled_category` needs a `labels_key`.")
    if sample_key is not None:
        categories(source, sample_key)
    design, batches = covariates.design(source), covariates.batches(source)
    graph = None if graph_key is None else read_graph(source, graph_key)
    measured = modalities.for_training(source, modality_keys or {})
    try:
        found = survey(source, location, units, batches)
    except WrongMatrixError as error:
        raise InputError(f"{error} {_way_out(source, location, str(error))}") from None
    layout = Layout(found, covariates, design, batches, graph_key, graph, measured)
    dataset = Dataset(source, layout)
    _require_paired(layout)
    layout.columns = _chosen_genes(dataset, mask_var)
    _tell(layout)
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
        rna_key=rna_key,
        are_counts=found.units.are_counts,
        n_cells=len(dataset.distinct_rows),
    )
    _SETUPS[id(source.data)] = layout, schema
    weakref.finalize(source.data, _SETUPS.pop, id(source.data), None)


def _require_paired(layout: Layout) -> None:
    for key, measured in layout.modalities.items():
        if (n_paired := (measured.present & layout.survey.is_filled).sum()) < MIN_CELLS:
            raise InputError(
                f"Only {n_paired} cells have both RNA and {key!r}, and {MIN_CELLS} are needed. "
                "Does each cell have the same name in both?"
            )


def _chosen_genes(dataset: Dataset, mask_var: object) -> np.ndarray:
    if len(dataset.distinct_rows) < MIN_CELLS:
        raise InputError(
            f"The model needs at least {MIN_CELLS} cells that differ, and all but "
            f"{len(dataset.distinct_rows)} of these are copies."
        )
    mask = gene_choice.user_mask(dataset.source, mask_var, dataset.genes)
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


def _tell(layout: Layout) -> None:
    found = layout.survey
    message = (
        f"{found.location} is taken for {found.units.description}. "
        f"Using {len(layout.columns):,} of its {len(found.genes.names):,} genes."
    )
    for kind, names in found.set_aside.items():
        message += f" {len(names):,} features are not genes but {kind}: {examples(names[:3], 2)}."
    filled = found.fingerprints[found.is_filled]
    if n_copies := len(filled) - len(np.unique(filled)):
        message += f" {n_copies:,} cells are copies of others, and count once in training."
    for key, measured in layout.modalities.items():
        if n_lacking := (found.is_filled & ~measured.present).sum():
            message += f" {n_lacking:,} cells have RNA but no {key!r}."
    logger.info(message)


def _way_out(source: Source, refused: Location, reason: str) -> str:
    """Advice that names the other matrices of the RNA that would do."""
    advice = []
    for location in locations(source.rna):
        with suppress(InputError):
            if location != refused:
                holds = survey(source, location).units.description.partition(",")[0]
                advice.append(f"{location} holds {holds}: pass `{location.as_argument()}`.")
    or_state = " If you know what the values are, pass `units`." * ("turned back" in reason)
    return (
        " ".join(advice) or "Load the counts again, and keep a copy of them in a layer."
    ) + or_state
