"""Reads a whole matrix once, to refuse what cannot be used and to learn its units."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from scvi_cplmix._data.genes import Genes
from scvi_cplmix._data.matrix import Location, read_chunks
from scvi_cplmix._data.source import Source
from scvi_cplmix._data.units import SCALES, Clues, Units, decide_units, gather_clues
from scvi_cplmix._messages import InputError, examples

MIN_CELLS_FOR_PATTERNS = 20


class WrongMatrixError(InputError):
    """The matrix holds no expression that we can read, though another of the AnnData may."""


class Survey(NamedTuple):
    """What is known about a matrix that passed all checks."""

    location: Location
    shape: tuple[int, int]
    """Of the matrix as it is stored."""
    kinds: np.ndarray
    """What each column of the matrix measures. The fields below cover only the genes."""
    genes: Genes
    units: Units
    fingerprints: np.ndarray
    """One number for each cell, which changes with its values."""
    n_detected: np.ndarray
    """For each gene, the cells in which it is not zero."""
    set_aside: dict[str, list[str]]
    """The names of the columns that are not read as genes, by their kind."""

    @property
    def is_filled(self) -> np.ndarray:
        """A mask of the cells that have any counts."""
        return self.fingerprints > 0

    @property
    def gene_columns(self) -> np.ndarray:
        """The columns that are genes."""
        return gene_columns(self.kinds)


def gene_columns(kinds: np.ndarray) -> np.ndarray:
    """The columns that are genes. A matrix with none, such as of proteins alone, is read whole."""
    return np.flatnonzero((kinds == "gene") | (kinds != "gene").all())


def fingerprints(chunk: sparse.csr_array) -> np.ndarray:
    """A weighted sum of each row, with another weight for each column."""
    return chunk @ np.random.default_rng(0).random(chunk.shape[1])


def survey(
    source: Source,
    location: Location,
    stated: str | None = None,
    batches: pd.Categorical | None = None,
    *,
    may_be_empty: bool = False,
) -> Survey:
    """Check the matrix at `location`. `batches` only serve to say where a problem lies."""
    genes, kinds = source.features(location.use_raw)
    columns = gene_columns(kinds)
    other_kinds = dict.fromkeys(np.delete(kinds, columns))
    set_aside = {kind: list(genes.names[kinds == kind]) for kind in other_kinds}
    genes, n_detected = genes.take(columns), np.zeros(len(columns), int)
    parts, prints, bad_columns, first = [], [], [], None
    bad_rows: list[np.ndarray] = []
    for rows, chunk in read_chunks(source.rna_matrix(location), columns):
        bad = np.flatnonzero(~np.isfinite(chunk.data))
        if len(bad) or bad_rows:
            bad_rows.append(rows[0] + np.searchsorted(chunk.indptr, bad, "right") - 1)
            bad_columns.append(chunk.indices[bad])
        elif chunk.data.min(initial=0) < 0:
            raise WrongMatrixError(
                f"{location} has negative values, as after scaling, CLR or Pearson residuals. "
                "The model needs counts, or normalised or log-normalised values."
            )
        else:
            first = chunk if first is None else first
            parts.append(gather_clues(chunk))
            prints.append(fingerprints(chunk))
            n_detected += np.bincount(chunk.indices, minlength=len(columns))
    if bad_rows:
        cells, where = np.concatenate(bad_rows), np.concatenate(bad_columns)
        raise InputError(
            f"{location} has {len(cells):,} NaN or infinite values, in cells "
            f"{examples(source.names[np.unique(cells)[:4]])} and genes "
            f"{examples(genes.names[np.unique(where)[:4]])}. "
            "Drop those cells or genes, or set the values to 0."
        )
    if first is None or not (n_detected.any() or may_be_empty):
        raise WrongMatrixError(f"{location} is empty or all zero.")
    clues = Clues(*map(np.concatenate, zip(*parts, strict=True)))
    units, stray = decide_units(clues, stated)
    if stray.any():
        place = f"cells {examples(source.names[stray][:4])}"
        if batches is not None:
            place = f"batches {examples(pd.unique(batches[stray]))}"
        kind = "log values" if units.scale == "linear" else "counts or other units"
        raise InputError(
            f"{location} mixes counts and log-normalised values: {stray.sum():,} cells, in "
            f"{place}, hold {kind}, unlike the rest. Join the samples again from their counts."
        )
    if clues.largest.max() > SCALES[units.scale].largest:
        raise InputError(
            f"{location} reaches {clues.largest.max():.4g}, too much for {units.scale}."
        )
    if not units.is_certain and (doubt := _doubt(first, clues, units)):
        raise WrongMatrixError(f"{location} cannot be turned back into counts: {doubt}.")
    shape = location.matrix(source.rna).shape
    return Survey(
        location, shape, kinds, genes, units, np.concatenate(prints), n_detected, set_aside
    )


def _doubt(chunk: sparse.csr_array, clues: Clues, units: Units) -> str | None:
    """Why values on no known lattice are not fractional counts, TPM or their logarithms."""
    if chunk.shape[0] < MIN_CELLS_FOR_PATTERNS:
        return None
    lowest = np.full(chunk.shape[1], np.inf, np.float32)
    np.minimum.at(lowest, chunk.indices, chunk.data)
    repeats = (chunk.data == lowest[chunk.indices]) & (chunk.data != np.rint(chunk.data))
    if repeats.sum() - np.isfinite(lowest).sum() > 0.1 * chunk.nnz:
        return "each gene has a scale of its own, as after CLR across cells or scaling"
    spread = np.sqrt((chunk.power(2).mean(0) - chunk.mean(0) ** 2).clip(0))[np.isfinite(lowest)]
    if np.isclose(spread, 1, atol=0.15).mean() > 0.5 and abs(np.median(spread) - 1) < 0.05:
        return "the genes were scaled to unit variance"
    if units.scale != "linear" and clues.largest.max() < SCALES["log1p_twice"].largest:
        return "its values are as small as after CLR, or after taking the logarithm twice"
    return None
