"""Reads further measurements of the same cells: proteins, peaks or continuous features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scvi_cplmix._config import MIN_CELLS, one_of
from scvi_cplmix._data.genes import MIN_SHARED, describe
from scvi_cplmix._data.matrix import Location, locations, read_chunks
from scvi_cplmix._messages import InputError, examples, warn

KINDS = ("protein", "peaks", "continuous")
MAX_DENSE_FEATURES = 5000


class Measured(NamedTuple):
    """One modality of all cells."""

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


def for_training(
    adata: AnnData, location: Location, modality_keys: Mapping[str, str] | None
) -> dict[str, Measured]:
    """Check the modalities that the user named."""
    if not isinstance(modality_keys, Mapping | None) or "rna" in (modality_keys or {}):
        raise InputError(
            f"`modality_keys` maps keys of adata.obsm, other than 'rna', to one of {KINDS}."
        )
    found = {}
    for key, kind in (modality_keys or {}).items():
        one_of(f"modality_keys[{key!r}]", kind, KINDS)
        if (measured := read(adata, location, key, kind)) is None:
            raise InputError(
                f"adata.obsm has no {key!r}; it has {examples(adata.obsm, 8) or 'no keys'}. "
                "To use the features that adata.var marks as antibodies or peaks, the key is "
                "'protein' or 'peaks'."
            )
        if measured.present.sum() < MIN_CELLS:
            raise InputError(
                f"Only {measured.present.sum()} cells have {key!r}, and {MIN_CELLS} are needed."
            )
        found[key] = measured
    return found


def read(
    adata: AnnData, location: Location, key: str, kind: str, wanted: list[str] | None = None
) -> Measured | None:
    """A modality from `obsm`, or the columns that `var` marks, with the `wanted` features."""
    stored, names = _stored(adata, location, key)
    if stored is None:
        return None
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
        present = (np.isfinite(values) if kind == "continuous" else values > 0).any(1)
    if np.isinf(numbers).any():
        raise InputError(f"Modality {key!r} has infinite values. Set them to NaN.")
    if (
        kind != "continuous"
        and (np.nan_to_num(numbers) != np.rint(np.abs(np.nan_to_num(numbers)))).any()
    ):
        raise InputError(
            f"Modality {key!r} is given as {kind!r}, which means counts, but it has negative or "
            "fractional values, as after CLR or scaling. Give its counts, or set it up as "
            "'continuous'."
        )
    measured = Measured(kind, names, values, present)
    return measured if wanted is None or wanted == names else _aligned(measured, key, wanted)


def _stored(adata: AnnData, location: Location, key: str) -> tuple[Any, list[str]]:
    if key in adata.obsm:
        stored = adata.obsm[key]
        stored = (
            stored.to_memory()
            if hasattr(stored, "to_memory")
            else stored.compute()
            if hasattr(stored, "compute")
            else stored
        )
        if not isinstance(stored, pd.DataFrame):
            return stored, list(map(str, adata.uns.get(f"{key}_names", range(stored.shape[-1]))))
        is_numeric = all(map(pd.api.types.is_numeric_dtype, stored.dtypes))
        return stored.to_numpy(float, na_value=np.nan) if is_numeric else stored.to_numpy(), list(
            map(str, stored.columns)
        )
    if location in locations(adata):
        features, kinds = describe(adata, location.use_raw)
        if len(columns := np.flatnonzero(kinds == key)):
            chunks = [chunk for _, chunk in read_chunks(location.matrix(adata), columns)]
            return sparse.vstack(chunks, format="csr"), list(features.names[columns])
    return None, []


def _aligned(measured: Measured, key: str, wanted: list[str]) -> Measured:
    """With the model's features, by name. Unnamed ones must be as many as the model has."""
    names, n_wanted = pd.Index(measured.names), len(wanted)
    is_unnamed = any(
        side == [str(k) for k in range(len(side))] for side in (measured.names, wanted)
    )
    if is_unnamed and len(names) == n_wanted:
        return measured._replace(names=wanted)
    first = np.flatnonzero(~names.duplicated())
    columns = np.append(first, -1)[names[first].get_indexer(wanted)]
    found = f"Modality {key!r} has {(columns >= 0).sum():,} of the model's {n_wanted:,} features"
    if is_unnamed or (columns >= 0).mean() < MIN_SHARED:
        raise InputError(
            f"Modality {key!r} has {len(names):,} features, too few of which can be matched by "
            f"name with the model's {n_wanted:,}."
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
