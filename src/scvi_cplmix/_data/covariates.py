"""Turns columns of `obs` into the design matrix of batches and covariates."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from scvi_cplmix._config import MAX_COVARIATE_COLUMNS
from scvi_cplmix._data.source import Source
from scvi_cplmix._messages import InputError, examples, warn

Keys = str | Iterable[str] | None
MISSING_AS_TEXT = ("", "na", "n/a", "nan", "<na>")


class Design(NamedTuple):
    """The covariates of some cells."""

    known: sparse.csr_array
    """One column for each level seen in training, then one for each continuous covariate."""
    unseen: np.ndarray
    """A group from 0 up for cells with a level that training never saw, and -1 for the rest."""

    def take(self, rows: np.ndarray) -> "Design":
        """Some of the cells."""
        return Design(self.known[rows], self.unseen[rows])

    def groups(self, blocks: list[slice]) -> np.ndarray:
        """A number for each combination of the levels in some `blocks`, such as one library."""
        levels = [self.known[:, x] @ np.arange(1, x.stop - x.start + 1) for x in blocks]
        return np.unique(np.column_stack([self.unseen, *levels]), axis=0, return_inverse=True)[
            1
        ].ravel()

    def same_as(self, other: "Design") -> bool:
        """Whether every cell has the same covariates in both."""
        return np.array_equal(self.unseen, other.unseen) and not (self.known != other.known).nnz


@dataclass
class Covariates:
    """The covariates of the training data."""

    batch_key: str | None
    levels: dict[str, list[str]]
    """For each categorical covariate, the batch among them, the levels that had cells."""
    moments: dict[str, list[float]]
    """For each continuous covariate, its mean and standard deviation."""
    state_keys: list[str]
    """The covariates whose effect stays in the state."""

    @classmethod
    def learn(
        cls, source: Source, batch_key: str | None, categorical: Keys, continuous: Keys, state: Keys
    ) -> "Covariates":
        """Check the named columns, and note their levels and scales."""
        if not isinstance(batch_key, str | None):
            raise InputError(
                "`batch_key` is the name of one column. Pass more as `categorical_covariate_keys`."
            )
        categorical, continuous = as_list(batch_key) + as_list(categorical), as_list(continuous)
        for key in as_list(state):
            if key not in categorical + continuous:
                is_float = pd.api.types.is_float_dtype(_column(source, key))
                (continuous if is_float else categorical).append(key)
        levels = {key: sorted(categories(source, key).categories) for key in categorical}
        values = {key: _numbers(source, key) for key in continuous}
        moments = {
            key: [float(np.nanmean(x)), float(np.nanstd(x)) or 1.0] for key, x in values.items()
        }
        covariates = cls(batch_key, levels, moments, as_list(state))
        if len(covariates.kept) > MAX_COVARIATE_COLUMNS:
            raise InputError(
                f"The batch and covariates have {len(covariates.kept):,} levels, and the limit is "
                f"{MAX_COVARIATE_COLUMNS:,}. Does one of {examples(levels)} name single cells?"
            )
        return covariates

    @property
    def keys(self) -> list[str]:
        """The columns of `obs` that the model reads."""
        return [*self.levels, *self.moments]

    @property
    def blocks(self) -> list[slice]:
        """The design's columns for each categorical covariate. The continuous ones follow."""
        ends = accumulate(map(len, self.levels.values()), initial=0)
        return [slice(*bounds) for bounds in pairwise(ends)]

    @property
    def state_blocks(self) -> list[slice]:
        """Those of the :attr:`blocks` whose effects stay in the state."""
        return [block for block in self.blocks if self.kept[block].any()]

    @property
    def kept(self) -> np.ndarray:
        """For each column of the design, whether its effect stays in the state."""
        owners = [key for key, levels in self.levels.items() for _ in levels] + list(self.moments)
        return np.array([key in self.state_keys for key in owners], bool)

    def batches(self, source: Source) -> pd.Categorical | None:
        """Each cell's batch, if there are batches."""
        if self.batch_key is None or self.batch_key not in source.column_names:
            return None
        return categories(source, self.batch_key)

    def design(self, source: Source) -> Design:
        """The covariates of any cells. Without the batch column, they count as one new batch."""
        n_cells = len(source.names)
        blocks, new_levels = [sparse.csr_array((n_cells, 0))], [np.full(n_cells, -1)]
        for key, levels in self.levels.items():
            if key == self.batch_key and key not in source.column_names:
                codes, known = np.zeros(n_cells, int), np.full(n_cells, -1)
            else:
                column = categories(source, key)
                codes = column.codes
                known = np.append(pd.Index(levels).get_indexer(column.categories), -1)[codes]
            rows = np.flatnonzero(known >= 0)
            entries = np.ones(len(rows)), (rows, known[rows])
            blocks.append(sparse.csr_array(entries, shape=(n_cells, len(levels))))
            new_levels.append(np.where(known < 0, codes, -1))
        for key, (mean, spread) in self.moments.items():
            scaled = (_numbers(source, key) - mean) / spread
            blocks.append(sparse.csr_array(np.nan_to_num(scaled)[:, None]))
        combinations = np.column_stack(new_levels)
        is_new = (combinations >= 0).any(1)
        unseen = np.full(n_cells, -1)
        unseen[is_new] = np.unique(combinations[is_new], axis=0, return_inverse=True)[1].ravel()
        return Design(sparse.hstack(blocks, format="csr", dtype=np.float32), unseen)


def as_list(keys: Keys) -> list[str]:
    """Column names, given as one, several or none."""
    if keys is None:
        return []
    return [keys] if isinstance(keys, str) else list(keys)


def categories(source: Source, key: str) -> pd.Categorical:
    """A categorical column as text, so that levels match however they were stored."""
    column = _column(source, key)
    if pd.api.types.is_float_dtype(column):
        raise InputError(
            f"adata.obs[{key!r}] holds floats, which cannot be batches or categories. Convert it "
            "with `.astype('category')`, or set it up as a continuous covariate."
        )
    stored = pd.Categorical(column).remove_unused_categories()
    levels = [str(level) for level in stored.categories]
    if blanks := [level for level in levels if level.strip().lower() in MISSING_AS_TEXT]:
        warn(
            f"adata.obs[{key!r}] holds {examples(blanks)}, which is read as a group like any "
            "other. If it stands for a missing value, fill it in or drop those cells."
        )
    return pd.Categorical(np.array([*levels, None], object)[stored.codes])


def _numbers(source: Source, key: str) -> np.ndarray:
    """A continuous column, with NaN for the cells that lie in none of the model's modalities."""
    is_measured = source.is_measured
    column = _column(source, key)[is_measured].astype(object).infer_objects()
    if not pd.api.types.is_numeric_dtype(column):
        raise InputError(
            f"adata.obs[{key!r}] holds text such as {examples(column[:1])}, which cannot be a "
            "continuous covariate. Convert it, or set it up as a categorical covariate."
        )
    numbers = np.full(len(is_measured), np.nan)
    numbers[is_measured] = column.to_numpy(float)
    if np.isinf(numbers).any():
        raise InputError(f"adata.obs[{key!r}] has infinite values. Replace them or drop the cells.")
    return numbers


def _column(source: Source, key: str) -> pd.Series:
    column = source.column(key)
    missing = column.isna().to_numpy() & source.is_measured
    if missing.any():
        raise InputError(
            f"adata.obs[{key!r}] has missing values in {missing.sum():,} cells, such as "
            f"{examples(source.names[missing][:3])}. {source.why_missing(key)}"
        )
    return column
