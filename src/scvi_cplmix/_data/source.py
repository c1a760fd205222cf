"""The user's object, which is read anew on every call so that nothing in it is ever stale."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scvi_cplmix._data.genes import Genes, describe
from scvi_cplmix._data.matrix import Location, holds_counts, locations, read_columns
from scvi_cplmix._messages import InputError, examples


class Table(NamedTuple):
    """One further modality as it is stored, with a row for each cell."""

    values: Any
    features: list[str]
    lacking: np.ndarray | None = None
    """A mask of the cells whose rows are only filled in."""
    origin: str = ""
    """Where it was found, if that is not where the user said."""


class Source:
    """An AnnData. `MuSource` reads a MuData through the same methods."""

    def __init__(self, data: Any, location: Location, *, names_tell_kinds: bool = True):
        self.data = data
        self.location = location
        """Where the training data kept their counts. Other modalities are first sought there."""
        self.names_tell_kinds = names_tell_kinds
        self.blank_rna: AnnData | None = None
        """Stands in for the RNA of cells that have only other modalities."""

    @property
    def names(self) -> pd.Index:
        """The cells' names."""
        return pd.Index(self.data.obs_names)

    @property
    def is_measured(self) -> np.ndarray:
        """A mask of the cells that lie in a modality of the model. The others need no columns."""
        return np.ones(self.data.n_obs, bool)

    def require_aligned(self) -> None:
        """Refuse modalities whose cells cannot be matched."""

    @property
    def rna(self) -> AnnData:
        """What holds the genes. Its cells may be others, so read them through `rna_matrix`."""
        return self.data if self.blank_rna is None else self.blank_rna

    def rna_matrix(self, location: Location) -> Any:
        """A matrix of the RNA, with a row for each cell."""
        return location.matrix(self.rna)

    def features(self, use_raw: bool) -> tuple[Genes, np.ndarray]:
        """The columns of the RNA's matrices, and the kind of each."""
        return describe(self.rna, use_raw, self.names_tell_kinds)

    def gene_column(self, key: str) -> Any:
        """A value for each of the RNA's features, or `None` if `var` has no such column."""
        return np.asarray(self.rna.var[key]) if key in self.rna.var.columns else None

    @property
    def column_names(self) -> list[str]:
        """The keys that `column` takes."""
        return list(self.data.obs.columns)

    def column(self, key: str) -> pd.Series:
        """A column of `obs`, in memory."""
        if key not in self.column_names:
            raise InputError(
                f"adata.obs has no column {key!r}; it has {examples(self.column_names, 8)}."
            )
        return self._column(key)

    def _column(self, key: str) -> pd.Series:
        return obs_column(self.data, key)

    def why_missing(self, key: str) -> str:
        """What to do about the missing values of a column."""
        return "Fill them in, or drop those cells."

    @property
    def graph_names(self) -> list[str]:
        """The keys that `graph` takes."""
        return list(self.data.obsp)

    def graph(self, key: str) -> sparse.coo_array:
        """A matrix of cells by cells."""
        return obsp_matrix(self.data, key)

    def offered(self) -> dict[str, list[str]]:
        """The names of the features of all that might be a further modality, by its key."""
        marked = {}
        if self._usual in locations(self.data):
            features, kinds = describe(self.data, self._usual.use_raw, self.names_tell_kinds)
            marked = {kind: list(features.names[kinds == kind]) for kind in set(kinds) - {"gene"}}
        return marked | {key: self._obsm_features(key) for key in self.data.obsm}

    def could_be(self, key: str, kind: str) -> bool:
        """Whether it may stand in for a modality of another name. `obsm` also holds results."""
        return kind != "continuous" and holds_counts(self.table(key, kind).values)

    def table(self, key: str, kind: str) -> Table:
        """One of those that are `offered`."""
        if key not in self.data.obsm:
            features, kinds = describe(self.data, self._usual.use_raw, self.names_tell_kinds)
            columns = np.flatnonzero(kinds == key)
            values = read_columns(self._usual.matrix(self.data), columns)
            return Table(values, list(features.names[columns]))
        values = _in_memory(self.data.obsm[key])
        if isinstance(values, pd.DataFrame):
            is_numeric = all(map(pd.api.types.is_numeric_dtype, values.dtypes))
            values = values.to_numpy(float, na_value=np.nan) if is_numeric else values.to_numpy()
        return Table(values, self._obsm_features(key))

    @property
    def _usual(self) -> Location:
        return self.location if self.location in locations(self.data) else Location()

    def _obsm_features(self, key: str) -> list[str]:
        stored = self.data.obsm[key]
        if hasattr(stored, "columns"):
            return list(map(str, stored.columns))
        width = getattr(stored, "shape", [0])[-1]  # a ragged array has no shape
        return list(map(str, self.data.uns.get(f"{key}_names", range(width))))


def obs_column(adata: AnnData, key: str) -> pd.Series:
    """A column of one `obs`, which may be lazy."""
    column = adata.obs[key]
    return column if isinstance(column, pd.Series) else adata.obs[[key]].to_memory()[key]


def obsp_matrix(adata: AnnData, key: str) -> sparse.coo_array:
    """A matrix of one `obsp`, which may be lazy."""
    stored = adata.obsp[key]
    if stored.shape != (adata.n_obs, adata.n_obs):
        raise InputError(f"adata.obsp[{key!r}] has shape {stored.shape}, not cells × cells.")
    return sparse.coo_array(_in_memory(stored))


def _in_memory(stored: Any) -> Any:
    if isinstance(stored, pd.DataFrame):
        return stored  # one of its columns may be called "compute"
    if hasattr(stored, "to_memory"):
        return stored.to_memory()
    return stored.compute() if hasattr(stored, "compute") else stored
