"""Reads any expression matrix of an AnnData in chunks of one form."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from anndata.abc import CSCDataset
from scipy import sparse

from scvi_cplmix._messages import InputError, progress

VALUES_PER_CHUNK = 2**23
CELLS_PER_CHUNK = 2048


class Location(NamedTuple):
    """Where in an AnnData the expression is."""

    layer: str | None = None
    use_raw: bool = False

    def __str__(self) -> str:
        if self.use_raw:
            return "adata.raw"
        return "adata.X" if self.layer is None else f"adata.layers[{self.layer!r}]"

    def as_argument(self) -> str:
        """What to pass to `setup_anndata` to choose this matrix."""
        return "use_raw=True" if self.use_raw else f"layer={self.layer!r}"

    def distance(self, other: "Location") -> tuple[bool, bool]:
        """Sorts the places where counts may be: this one first, and layers of other things last."""
        return other != self, other.layer is not None and "count" not in other.layer

    def matrix(self, adata: AnnData) -> Any:
        """The matrix as AnnData holds it: in memory, on disk or lazy."""
        if self.use_raw:
            return adata.raw.X
        return adata.X if self.layer is None else adata.layers[self.layer]


def locations(adata: AnnData) -> list[Location]:
    """Every matrix that `adata` holds."""
    has_x = False
    with suppress(KeyError):  # a backed file with no X
        has_x = adata.X is not None
    layers = [Location(layer) for layer in adata.layers if layer is not None]
    return [Location()] * has_x + layers + [Location(use_raw=True)] * (adata.raw is not None)


def locate(adata: AnnData, layer: str | None, use_raw: bool) -> Location:
    """The matrix that the user means."""
    if layer is not None and use_raw:
        raise InputError("Pass `layer` or `use_raw=True`, not both.")
    wanted, present = Location(layer, use_raw), locations(adata)
    if wanted == Location() and present == [Location(use_raw=True)]:
        return present[0]
    if wanted not in present:
        choices = " or ".join(f"`{location.as_argument()}`" for location in present)
        raise InputError(f"There is no {wanted}." + f" Pass {choices}." * bool(present))
    return wanted


def read_chunks(
    matrix: Any, columns: np.ndarray, rows: np.ndarray | None = None, batch_size: int | None = None
) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
    """The sorted `rows` and `columns`, in chunks of float32 CSR with no stored zeros."""
    matrix = _by_rows(matrix)
    if np.dtype(matrix.dtype).kind not in "biuf":
        raise InputError(f"The matrix holds {matrix.dtype} values. Pass one of numbers.")
    n_cells, n_genes = matrix.shape
    rows, step = (
        np.arange(n_cells) if rows is None else rows,
        min(max(VALUES_PER_CHUNK // max(n_genes, 1), 1), batch_size or CELLS_PER_CHUNK),
    )
    in_memory = is_in_memory(matrix)
    # A file is read in runs of rows, and gives the wanted ones of each.
    runs = (np.arange(len(rows)) if in_memory else rows) // step
    with progress("Reading cells", len(rows)) as bar:
        for part in np.split(rows, np.flatnonzero(np.diff(runs)) + 1) if len(rows) else []:
            run = slice(int(part[0]), int(part[-1]) + 1)
            if run.stop - run.start == len(part):
                chunk = _canonical(_rows_of(matrix, run))
            else:
                chunk = _canonical(matrix[part] if in_memory else matrix[run][part - run.start])
            yield part, chunk if len(columns) == n_genes else chunk[:, columns]
            bar.update(len(part))


def is_in_memory(matrix: Any) -> bool:
    """Whether the matrix is neither backed nor lazy."""
    return isinstance(matrix, np.ndarray) or sparse.issparse(matrix)


def read_columns(matrix: Any, columns: np.ndarray) -> sparse.csr_array:
    """Some columns of all rows, in memory."""
    return sparse.vstack([chunk for _, chunk in read_chunks(matrix, columns)], format="csr")


def holds_counts(matrix: Any) -> bool:
    """Whether the first rows are whole numbers, and none is negative. NaN is passed over."""
    if np.dtype(matrix.dtype).kind not in "biuf" or len(matrix.shape) != 2:
        return False
    rows = np.arange(min(matrix.shape[0], CELLS_PER_CHUNK))
    chunks = read_chunks(matrix, np.arange(matrix.shape[1]), rows)
    return all(are_counts(chunk.data) for _, chunk in chunks)


def are_counts(values: np.ndarray) -> bool:
    """Whether all are whole numbers or NaN, and none is negative."""
    return bool((np.isnan(values) | (values == np.rint(np.abs(values)))).all())


class Reordered:
    """Reads as a matrix with the rows `places` of another, and with an empty row for each -1."""

    def __init__(self, matrix: Any, places: np.ndarray):
        self.stored, self.places = matrix, places
        self.shape = len(places), matrix.shape[1]
        self.dtype = matrix.dtype

    @cached_property
    def _matrix(self) -> Any:
        return _by_rows(self.stored)

    def __getitem__(self, run: slice) -> sparse.csr_array:
        rows, order = np.unique(self.places[run], return_inverse=True)
        empty = sparse.csr_array((int(rows[0] < 0), self.shape[1]), dtype=np.float32)
        chunks = read_chunks(self._matrix, np.arange(self.shape[1]), rows[rows >= 0])
        return sparse.vstack([empty, *(chunk for _, chunk in chunks)], format="csr")[order]


def _by_rows(matrix: Any) -> Any:
    if isinstance(matrix, CSCDataset):
        matrix = matrix.to_memory()  # each chunk of rows would read the whole file
    return matrix.tocsr() if sparse.issparse(matrix) else matrix


def _rows_of(matrix: Any, run: slice) -> Any:
    if not sparse.issparse(matrix):
        return matrix[run]
    # Several times as fast as scipy's slice, which checks the column of each value.
    starts = matrix.indptr[run.start : run.stop + 1]
    stored = slice(starts[0], starts[-1])
    return sparse.csr_array(
        (matrix.data[stored], matrix.indices[stored], starts - starts[0]),
        shape=(len(starts) - 1, matrix.shape[1]),
    )


def _canonical(chunk: Any) -> sparse.csr_array:
    if hasattr(chunk, "compute"):
        chunk = chunk.compute()
    if not sparse.issparse(chunk):
        return sparse.csr_array(np.asarray(chunk, np.float32))
    chunk = sparse.csr_array(chunk, dtype=np.float32)
    if not (chunk.has_canonical_format and chunk.data.all()):
        chunk = chunk.copy()  # a chunk can share its memory with the user's matrix
        chunk.sum_duplicates()
        chunk.eliminate_zeros()
    return chunk


def reduce_rows(operation: np.ufunc, values: np.ndarray, chunk: sparse.csr_array) -> np.ndarray:
    """Reduce `values`, one for each stored entry of `chunk`, within rows. Empty rows give 0."""
    filled = np.diff(chunk.indptr) > 0
    result = np.zeros(len(filled), values.dtype)
    result[filled] = operation.reduceat(values, chunk.indptr[:-1][filled])
    return result
