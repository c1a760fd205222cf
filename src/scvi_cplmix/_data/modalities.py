"""Reads further measurements of the same cells: proteins, peaks or continuous features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from scvi_cplmix._config import MIN_CELLS, one_of
from scvi_cplmix._data.genes import MIN_SHARED, find_respelled
from scvi_cplmix._data.kinds import kinds_by_name
from scvi_cplmix._data.matrix import are_counts
from scvi_cplmix._data.source import Source, Table
from scvi_cplmix._messages import InputError, examples, logger, warn

KINDS = ("protein", "peaks", "continuous")
MAX_DENSE_FEATURES = 5000


class Measured(NamedTuple):
    """One modality of all cells."""

    key: str
    """What the data call it. The model may call it something else."""
    kind: str
    names: list[str]
    values: Any
    """Sparse for peaks. Otherwise dense, with NaN for what was not measured."""
    present: np.ndarray
    """A mask of the cells that have the modality."""

    def same_as(self, other: "Measured") -> bool:
        """Whether both hold the same values."""
        if self.values.shape != other.values.shape:
            return False
        return (
            not (self.values != other.values).nnz
            if self.kind == "peaks"
            else np.array_equal(self.values, other.values, equal_nan=True)
        )


def require_mapping(modality_keys: object) -> None:
    """Refuse a `modality_keys` of the wrong form."""
    if modality_keys is None:
        return
    if not isinstance(modality_keys, Mapping) or "rna" in modality_keys:
        raise InputError(
            f"`modality_keys` maps keys of adata.obsm, other than 'rna', to one of {KINDS}."
        )
    for key, kind in modality_keys.items():
        one_of(f"modality_keys[{key!r}]", kind, KINDS)


def for_training(source: Source, kinds: Mapping[str, str]) -> dict[str, Measured]:
    """Check the modalities that the user named."""
    found = {}
    for key, kind in kinds.items():
        if key not in source.offered():
            raise InputError(
                f"adata.obsm has no {key!r}; it has {examples(source.data.obsm, 8) or 'no keys'}. "
                "To use the antibodies or peaks among the genes, the key is 'protein' or 'peaks'."
            )
        table = _without_tags(source.table(key, kind), key, kind)
        if table.origin:
            logger.info(f"The counts of {key!r} are read from {table.origin}.")
        found[key] = _measured(table, key, kind)
        if (n_present := found[key].present.sum()) < MIN_CELLS:
            raise InputError(f"Only {n_present} cells have {key!r}, and {MIN_CELLS} are needed.")
    return found


def read(source: Source, key: str, kind: str, wanted: list[str]) -> Measured:
    """A modality that the data offer under this key, with the `wanted` features."""
    measured = _measured(source.table(key, kind), key, kind)
    return measured if wanted == measured.names else _aligned(measured, key, wanted)


def _without_tags(table: Table, key: str, kind: str) -> Table:
    """Hashtags often come among the antibodies, and would cut each type by sample."""
    if kind == "peaks":
        return table
    names = pd.Index(table.features, dtype=object)
    is_tag = np.isin(kinds_by_name(names), ("tags", "controls"))
    if is_tag.all() or not is_tag.any():
        return table
    logger.info(f"Tags and controls in {key!r} are left out: {examples(names[is_tag])}.")
    kept = np.flatnonzero(~is_tag)
    return table._replace(values=table.values[:, kept], features=list(names[kept]))


def _measured(table: Table, key: str, kind: str) -> Measured:
    stored, names, lacking, _ = table
    if np.dtype(stored.dtype).kind not in "biuf" or stored.ndim != 2:
        raise InputError(f"Modality {key!r} must be a table of numbers, with a row for each cell.")
    if kind != "peaks" and stored.shape[1] > MAX_DENSE_FEATURES:
        raise InputError(
            f"Modality {key!r} has {stored.shape[1]:,} features. Only peaks may have over "
            f"{MAX_DENSE_FEATURES:,}."
        )
    if kind == "peaks":
        values = sparse.csr_array(stored, dtype=np.float32, copy=True)
        numbers = values.data = np.nan_to_num(values.data, posinf=np.inf)
        values.eliminate_zeros()
        present = np.diff(values.indptr) > 0
    else:
        numbers = values = np.array(
            stored.toarray() if sparse.issparse(stored) else stored, np.float32
        )
        if lacking is not None:
            values[lacking] = np.nan
        present = (np.isfinite(values) if kind == "continuous" else values > 0).any(1)
    if np.isinf(numbers).any():
        raise InputError(f"Modality {key!r} has infinite values. Set them to NaN.")
    if kind != "continuous" and not are_counts(numbers):
        raise InputError(
            f"Modality {key!r} is given as {kind!r}, which means counts, but it has negative or "
            "fractional values, as after CLR or scaling. Give its counts, or set it up as "
            "'continuous'."
        )
    return Measured(key, kind, names, values, present)


def is_unnamed(features: list[str]) -> bool:
    """Whether the features are only numbered."""
    return all(name == str(k) for k, name in enumerate(features))


def feature_columns(present: list[str], wanted: list[str]) -> np.ndarray:
    """The column of each wanted feature, or -1."""
    names = pd.Index(present, dtype=object)
    first = np.flatnonzero(~names.duplicated())
    columns = np.append(first, -1)[names[first].get_indexer(wanted)]
    return find_respelled(pd.Index(wanted, dtype=object), names, columns)


def _aligned(measured: Measured, key: str, wanted: list[str]) -> Measured:
    """With the model's features, by name. Unnamed ones must be as many as the model has."""
    names, n_wanted = measured.names, len(wanted)
    lacks_names = is_unnamed(names) or is_unnamed(wanted)
    if lacks_names and len(names) == n_wanted:
        return measured._replace(names=wanted)
    columns = feature_columns(names, wanted)
    found = f"Modality {key!r} has {(columns >= 0).sum():,} of the model's {n_wanted:,} features"
    if lacks_names or (columns >= 0).mean() < MIN_SHARED:
        raise InputError(
            f"Modality {key!r} has {len(names):,} features, too few of which can be matched by "
            f"name with the model's {n_wanted:,}: it has {examples(names[:2])}, and the model "
            f"{examples(wanted[:2])}. Rename them to match, or leave the modality out."
        )
    if (columns < 0).any():
        warn(f"{found}. The others are given their mean in the training cells.")
    values = measured.values[:, columns]
    if measured.kind == "peaks":
        return measured._replace(
            names=wanted, values=values @ sparse.diags_array((columns >= 0).astype(np.float32))
        )
    return measured._replace(
        names=wanted, values=np.where(columns >= 0, values, np.float32(np.nan))
    )
