"""Reads a MuData. Its modalities may hold other cells than it does, and in any order."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from scvi_cplmix._data.genes import describe
from scvi_cplmix._data.matrix import Location, Reordered, holds_counts, locations, read_columns
from scvi_cplmix._data.source import Source, Table, obs_column, obsp_matrix
from scvi_cplmix._messages import InputError, examples, warn

COUNT_LAYERS = r"(?i)count|umi|^raw$"


class MuSource(Source):
    """All cells of a MuData, in its order. Each modality's are found by name."""

    def __init__(
        self,
        data: MuData,
        location: Location,
        rna_key: str | None,
        others: Iterable[str] = (),
        *,
        names_tell_kinds: bool = True,
    ):
        super().__init__(data, location, names_tell_kinds=names_tell_kinds)
        self.rna_key = rna_key
        self.used = [key for key in (rna_key, *others) if key is not None]
        """The modalities that the model reads, with the RNA first."""

    @property
    def is_measured(self) -> np.ndarray:
        """A mask of the cells that lie in a modality of the model. The others need no columns."""
        return np.any([self._places(key) >= 0 for key in self.used], 0)

    def require_aligned(self) -> None:
        """Refuse modalities whose cells cannot be matched."""
        for key in self.used:
            if key not in self.data.mod:
                raise InputError(f"The MuData no longer has the modality {key!r}.")
            if not self._can_be_matched(key):
                raise InputError(
                    f"Cell names are repeated, so modality {key!r} cannot be aligned. Make them "
                    "unique, in the same way in each modality."
                )
            if (self._places(key) >= 0).sum() < self.data.mod[key].n_obs:
                raise InputError(
                    f"Modality {key!r} has cell names that mdata.obs_names lacks. After renaming "
                    "or adding cells in a modality, call `mdata.update()`."
                )
        first, *others = self.used
        for key in others:
            if not ((self._places(first) >= 0) & (self._places(key) >= 0)).any():
                ours, theirs = (examples(self.data.mod[k].obs_names[:2]) for k in (first, key))
                raise InputError(
                    f"Modalities {first!r} and {key!r} share no cell name: one has {ours} and "
                    f"the other {theirs}. Give each cell one name in both, and call "
                    "`mdata.update()`. If they are other cells, pass each modality by itself."
                )

    @property
    def rna(self) -> AnnData:
        """What holds the genes. Its cells may be others, so read them through `rna_matrix`."""
        if self.blank_rna is not None:
            return self.blank_rna
        return AnnData() if self.rna_key is None else self.data.mod[self.rna_key]

    def rna_matrix(self, location: Location) -> Any:
        """A matrix of the RNA, with a row for each cell."""
        matrix = location.matrix(self.rna)
        if self.rna_key is None or self.blank_rna is not None:
            return matrix
        return self._aligned(matrix, self.rna_key)

    def gene_column(self, key: str) -> Any:
        """A value for each of the RNA's features, from its own `var` or else the MuData's."""
        own = super().gene_column(key.removeprefix(f"{self.rna_key}:"))
        if own is not None or key not in self.data.var.columns:
            return own
        return self.data.var[key][np.ravel(self.data.varmap[self.rna_key]) > 0]

    @property
    def column_names(self) -> list[str]:
        """The keys that `column` takes."""
        return self._keys_of(lambda part: part.obs.columns)

    def _column(self, key: str) -> pd.Series:
        """From the first table that has it. Others that agree with it add the cells it lacks."""
        (first, column), *others = self._copies(key).items()
        for name, other in others:
            shared = column.index.intersection(other.index)
            if _differ(column[shared], other[shared]):
                self._report_conflict(key, first, name)
            elif len(shared) < len(other):
                column = _joined(column, other.drop(shared))
        if column.dtype.kind in "iub":
            column = column.convert_dtypes()  # or a gap would turn whole numbers into floats
        column = column[self.is_measured[column.index]].reindex(range(self.data.n_obs))
        return column.set_axis(self.names)

    def _copies(self, key: str) -> dict[str, pd.Series]:
        """The column in each table that has it, indexed by the cells' positions."""
        copies = {}
        for name in filter(self._can_be_matched, self._in_order()):
            part, own_key = self.data.mod[name], key.removeprefix(f"{name}:")
            if own_key in part.obs.columns:
                places = self._places(name)
                cells = np.flatnonzero(places >= 0)
                values = obs_column(part, own_key).iloc[places[cells]]
                copies[f"mdata[{name!r}].obs[{own_key!r}]"] = values.set_axis(cells)
        if key not in self.data.obs.columns:
            return copies
        own = {f"mdata.obs[{key!r}]": self.data.obs[key].reset_index(drop=True)}
        return copies | own if self._names_a_modality(key) else own | copies

    def _report_conflict(self, key: str, first: str, other: str) -> None:
        if self._names_a_modality(key):
            raise InputError(
                f"{other} is a copy of {first}, but they differ. Delete the one that is out of "
                "date, or give both the same values."
            )
        warn(
            f"{first} and {other} differ, and the first is read. For a modality's own column, "
            f"put its name in front, as in '{self.used[0]}:{key}'."
        )

    def why_missing(self, key: str) -> str:
        """What to do about the missing values of a column."""
        if key in self.data.obs.columns:
            return super().why_missing(key)
        return (
            "The column lies in a modality, which may lack cells that another has. Put it in "
            "mdata.obs for all cells, or keep only the cells that the modalities share."
        )

    @property
    def graph_names(self) -> list[str]:
        """The keys that `graph` takes."""
        return self._keys_of(lambda part: part.obsp)

    def graph(self, key: str) -> sparse.coo_array:
        """A matrix of cells by cells, from the MuData or else from a modality."""
        if key in self.data.obsp:
            return obsp_matrix(self.data, key)
        name = next(
            name
            for name in filter(self._can_be_matched, self._in_order())
            if key.removeprefix(f"{name}:") in self.data.mod[name].obsp
        )
        part, places = self.data.mod[name], self._places(name)
        cells = np.flatnonzero(places >= 0)
        ones = np.ones(len(cells), np.float32)
        spread = sparse.csr_array((ones, (cells, places[cells])), (len(places), part.n_obs))
        return (spread @ obsp_matrix(part, key.removeprefix(f"{name}:")) @ spread.T).tocoo()

    def offered(self) -> dict[str, list[str]]:
        """The names of the features of all that might be a further modality, by its key."""
        return {
            key: list(map(str, part.var_names))
            for key, part in self.data.mod.items()
            if key != self.rna_key and has_values(part)
        }

    def could_be(self, key: str, kind: str) -> bool:
        """Whether it may stand in for a modality of another name."""
        return True

    def table(self, key: str, kind: str) -> Table:
        """One of those that are `offered`, with the features that it has now."""
        part = self.data.mod[key]
        place = self._place_of_values(part, kind)
        columns = np.arange(part.n_vars)
        if place.use_raw:
            columns = describe(part, use_raw=True)[0].find(describe(part, use_raw=False)[0])
        matrix = self._aligned(place.matrix(part), key)
        is_found = columns >= 0
        values = read_columns(matrix, np.arange(matrix.shape[1]))
        values = values[:, columns[is_found]] if place.use_raw else values
        origin = "" if place in (self.location, Location()) else str(place)
        origin = origin.replace("adata", f"mdata[{key!r}]")
        names = list(map(str, part.var_names[is_found]))
        return Table(values, names, self._places(key) < 0, origin)

    def _place_of_values(self, part: AnnData, kind: str) -> Location:
        """Where the RNA's are, or else `X`. Counts are also sought where names promise them."""
        present = locations(part)
        usual = [place for place in (self.location, Location()) if place in present] or present
        if kind == "continuous":
            return usual[0]
        named = [x for x in present if x.use_raw or re.search(COUNT_LAYERS, x.layer or "")]
        named.sort(key=lambda place: place.layer != "counts")
        return next((x for x in usual + named if holds_counts(x.matrix(part))), usual[0])

    def _in_order(self) -> list[str]:
        return list(dict.fromkeys([*self.used, *self.data.mod]))

    def _keys_of(self, keys: Any) -> list[str]:
        """The MuData's own keys, and each modality's, with and without its name in front."""
        usable = filter(self._can_be_matched, self._in_order())
        pairs = [(name, key) for name in usable for key in keys(self.data.mod[name])]
        plain = [key for _, key in pairs]
        prefixed = [f"{name}:{key}" for name, key in pairs]
        return list(dict.fromkeys([*keys(self.data), *plain, *prefixed]))

    def _names_a_modality(self, key: str) -> bool:
        return key.startswith(tuple(f"{name}:" for name in self.data.mod))

    def _can_be_matched(self, key: str) -> bool:
        own = self.data.mod[key].obs_names
        return (own.is_unique and self.data.obs_names.is_unique) or self._is_in_order(key)

    def _is_in_order(self, key: str) -> bool:
        return self.data.mod[key].obs_names.equals(self.data.obs_names)

    def _places(self, key: str) -> np.ndarray:
        """The row of each cell in a modality, or -1."""
        if self._is_in_order(key):
            return np.arange(self.data.n_obs)
        return self.data.mod[key].obs_names.get_indexer(self.data.obs_names)

    def _aligned(self, matrix: Any, key: str) -> Any:
        return matrix if self._is_in_order(key) else Reordered(matrix, self._places(key))


def warn_of_removed_cells(mdata: MuData) -> None:
    """Say so if the MuData lists cells that none of its modalities has any more."""
    is_present = np.any([mdata.obs_names.isin(part.obs_names) for part in mdata.mod.values()], 0)
    if not is_present.all():
        warn(
            f"{(~is_present).sum():,} of mdata.obs_names are in no modality, and will get no type. "
            "After filtering or renaming cells in a modality, call `mdata.update()`."
        )


def has_values(part: AnnData) -> bool:
    """Whether a modality holds a matrix. That of immune receptors, for one, does not."""
    return any(location.matrix(part).shape[1] for location in locations(part))


def _differ(first: pd.Series, second: pd.Series) -> bool:
    return not np.array_equal(*(x.to_numpy(object, na_value=None) for x in (first, second)))


def _joined(first: pd.Series, second: pd.Series) -> pd.Series:
    joined = pd.concat([first, second])
    if not isinstance(first.dtype, pd.CategoricalDtype):
        return joined
    # The order is kept, since the first category is the reference of a test.
    levels = dict.fromkeys([*first.cat.categories, *second.dropna().unique()])
    return joined.astype(object).astype(pd.CategoricalDtype(list(levels)))
