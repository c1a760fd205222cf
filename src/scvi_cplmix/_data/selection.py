"""Masks and positions that users pass, as row or column numbers."""

import numpy as np
import pandas as pd

from scvi_cplmix._data.genes import find_respelled
from scvi_cplmix._messages import InputError, examples

# Concatenation leaves a missing value where a gene had no mark, and saving turns marks into text.
MARKS = dict.fromkeys(["true", "1", "1.0"], True) | dict.fromkeys(
    ["false", "0", "0.0", "nan", "none", "<na>", "na", ""], False
)


def as_mask(values: object, names: pd.Index, what: str) -> np.ndarray | None:
    """One truth value for each name, or `None` if `values` are no such mask."""
    flat = np.asarray(values).ravel()
    if flat.dtype != bool:
        codes, marks = pd.factorize(np.array([str(x).strip().lower() for x in flat], object))
        if not set(marks) <= set(MARKS):
            return None
        flat = np.array([MARKS[mark] for mark in marks], bool)[codes]
    if isinstance(values, pd.Series):
        return flat[_aligned(values.index, names, what)]
    return flat if len(flat) == len(names) else None


def _aligned(index: pd.Index, names: pd.Index, what: str) -> np.ndarray:
    """Where a series holds each name. One with an index of numbers is indexed by position."""
    if index.astype(str).equals(names.astype(str)):
        return np.arange(len(names))
    is_positional = pd.api.types.is_integer_dtype(index) and len(index) == len(names)
    wanted = pd.RangeIndex(len(names)) if is_positional else names
    if index.has_duplicates or wanted.has_duplicates:
        raise InputError(
            f"The mask is in another order, and {what} have repeated names. Make them unique."
        )
    places = find_respelled(wanted.astype(str), index.astype(str), index.get_indexer(wanted))
    if (places < 0).any():
        raise InputError(
            "The mask is a Series, so it is matched by its index, which lacks "
            f"{(places < 0).sum():,} {what} such as {examples(wanted[places < 0][:3])}. "
            "To match by position, use `.to_numpy()`."
        )
    return places


def row_numbers(indices: object, names: pd.Index) -> np.ndarray:
    """Positions of cells, from positions in any order or from a mask."""
    n_cells = len(names)
    rows = np.arange(n_cells) if indices is None else np.atleast_1d(np.asarray(indices))
    if rows.size == 0:
        return np.zeros(0, int)
    if (
        rows.ndim == 1
        and rows.dtype.kind in "iu"
        and -n_cells <= rows.min() <= rows.max() < n_cells
    ):
        return rows.astype(int) % n_cells
    if (
        rows.ndim == 1
        and rows.dtype.kind in "bOU"
        and (mask := as_mask(indices, names, "cells")) is not None
    ):
        return np.flatnonzero(mask)
    raise InputError(
        f"Cells are chosen by positions below {n_cells}, or by a boolean mask of that length; "
        f"got {len(rows)} values: {examples(rows[:4])}."
    )
