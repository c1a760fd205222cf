"""Tells what the values of a matrix are, and turns them back into counts.

Scaling a cell and taking logarithms keeps its counts on a lattice: undo the logarithm, and every
value is a whole multiple of what one count became. Finding that step recovers the counts exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from scvi_cplmix._data.matrix import reduce_rows

N_PROBES = 48
LARGEST_LOWEST_COUNT = 12
LATTICE_TOLERANCE = 4e-3
WIDEST_TOLERANCE = 0.3
LARGEST_TESTABLE_COUNT = 1000
LARGEST_LOG_VALUE = 20
LARGEST_NATURAL_LOG_VALUE = 14
MAX_DEPTH = 1e6


class Scale(NamedTuple):
    """A function that may have been applied to the values."""

    name: str
    undo: Callable[[np.ndarray], np.ndarray]
    largest: float
    """Values past it are not believed to be on this scale."""

    def linear(self, values: np.ndarray) -> np.ndarray:
        """The values before the function was applied."""
        return self.undo(np.minimum(values, self.largest))


def _logarithm(name: str, base: float) -> Scale:
    factor = float(np.log(base))
    return Scale(name, lambda values: np.expm1(values * factor), LARGEST_LOG_VALUE / factor)


SCALES = {
    "linear": Scale("", lambda values: values, np.inf),
    "log1p": _logarithm("log-", np.e),
    "log2": _logarithm("log2-", 2),
    "log10": _logarithm("log10-", 10),
    "sqrt": Scale("square roots of ", np.square, 1e9),
    "arcsinh": Scale("arcsinh-", np.sinh, LARGEST_LOG_VALUE),
    "log1p_twice": Scale("twice-log-", lambda values: np.expm1(np.expm1(values)), 3.0),
}
STATED_UNITS = ("counts", *SCALES)
COLUMN = {name: column for column, name in enumerate(SCALES)}


class Clues(NamedTuple):
    """What each cell's values say about the units. The last three have a column per scale."""

    filled: np.ndarray
    whole: np.ndarray
    largest: np.ndarray
    varied: np.ndarray
    """Enough distinct values that a lattice is no accident."""
    total: np.ndarray
    low: np.ndarray
    """A value near the bottom of the cell's range."""
    step: np.ndarray
    """What one count became, or NaN where the values lie on no lattice."""


class Units(NamedTuple):
    """What a matrix was taken for."""

    description: str
    are_counts: bool
    """Whether values are proportional to molecules or reads, and not divided by gene length."""
    scale: str
    step: np.ndarray
    """For each cell, what one count became."""
    on_lattice: np.ndarray
    is_certain: bool = True
    """Whether a lattice or a constant total proves the scale."""

    def to_counts(self, chunk: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
        """Convert the cells in `rows`, in place."""
        if self.scale != "linear" or (self.step[rows] != 1).any():
            lengths = np.diff(chunk.indptr)
            counts = SCALES[self.scale].linear(chunk.data.astype(float))
            counts /= self.step[rows].repeat(lengths)
            exact = self.on_lattice[rows].repeat(lengths) & (counts > 0.5)
            chunk.data = np.where(exact, np.rint(counts), counts).astype(np.float32)
        return chunk


def gather_clues(chunk: sparse.csr_array) -> Clues:
    """The clues of a chunk of finite, positive values."""
    filled = np.diff(chunk.indptr) > 0
    whole = ~reduce_rows(np.logical_or, chunk.data != np.rint(chunk.data), chunk)
    largest = reduce_rows(np.maximum, chunk.data, chunk)
    total = np.zeros((len(whole), len(SCALES)), np.float32)
    low, step = np.ones_like(total), np.full_like(total, np.nan)
    probes = _probes(chunk) if chunk.nnz else np.ones((len(whole), 1))
    # A scaled cell is whole too, if its depth happens to divide the target.
    step[whole, 0] = np.gcd.reduce(probes[whole].clip(1, 2**53).astype(int), 1)
    if whole.all():
        return Clues(filled, whole, largest, whole, total, low, step)
    smallest = reduce_rows(np.minimum, chunk.data, chunk).astype(float)
    values = np.column_stack([smallest, probes])[~whole]
    slack = _rounding(values)
    for column, scale in enumerate(SCALES.values()):
        total[:, column] = reduce_rows(np.add, scale.linear(chunk.data), chunk)
        low[:, column] = scale.linear(probes[:, N_PROBES // 10]).clip(1e-30, 1e30)
        linear = scale.linear(values)
        step[~whole, column] = _lattice_step(linear, scale.linear(values + slack) / linear - 1)
    # Values past the range of a scale were clipped above, and would fit anything.
    beyond = largest[:, None] > [scale.largest for scale in SCALES.values()]
    step[beyond] = total[beyond] = np.nan
    varied = (np.diff(probes) > 0).sum(1) >= 3
    return Clues(filled, whole, largest, varied, total, low, step)


def _probes(chunk: sparse.csr_array) -> np.ndarray:
    """Evenly spaced non-zero values of each cell, sorted."""
    offsets = np.diff(chunk.indptr)[:, None] * np.arange(N_PROBES) // N_PROBES
    positions = np.minimum(chunk.indptr[:-1, None] + offsets, chunk.nnz - 1)
    return np.sort(chunk.data[positions].astype(float))


def _rounding(values: np.ndarray) -> np.ndarray:
    """How far each value may be off, from being stored in half precision or with few decimals."""
    is_half = values.max() < 2**15 and (values.astype(np.float16) == values).all()
    slack = values * (2**-10 if is_half else 2**-22)
    for decimals in range(1, 6):
        if (np.abs(values - values.round(decimals)) <= slack).all():
            return slack + 0.5 / 10**decimals
    return slack


def _lattice_step(values: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The step of each row, whose smallest value comes first. `error` is relative."""
    step = np.full(len(values), np.nan)
    for lowest_count in range(1, LARGEST_LOWEST_COUNT + 1):
        rows = np.flatnonzero(np.isnan(step))
        counts = values[rows] * (lowest_count / values[rows, :1])
        tolerance = LATTICE_TOLERANCE + counts * (error[rows] + error[rows, :1])
        testable = (counts < LARGEST_TESTABLE_COUNT) & (tolerance < WIDEST_TOLERANCE / lowest_count)
        off = testable & (np.abs(counts - np.rint(counts)) > tolerance)
        fitting = rows[~off.any(1) & (testable.mean(1) > 0.2)]
        step[fitting] = values[fitting, 0] / lowest_count
    return step


def decide_units(clues: Clues, stated: str | None = None) -> tuple[Units, np.ndarray]:
    """The units of most cells, and a mask of the cells that are plainly on another scale."""
    fractional = ~clues.whole
    ones, none = np.ones(len(fractional), np.float32), np.zeros_like(fractional)
    if stated == "counts" or not fractional.any():
        return Units("counts", True, "linear", ones, clues.whole), none
    fits = np.isfinite(clues.step)
    name = stated or list(SCALES)[fits[fractional].mean(0).argmax()]
    column = COLUMN[name]
    if fits[fractional, column].mean() > 0.5 and _lattice_is_telling(fits[:, column], clues):
        step = np.where(fits[:, column], clues.step[:, column], clues.low[:, column])
        description = f"{SCALES[name].name}normalised counts, and converted back to counts"
        units = Units(description, True, name, step, fits[:, column])
    else:
        proven = stated or _scale_of_constant_total(clues)
        name = proven or _likely_scale(clues)
        column = COLUMN[name]
        step = np.fmax(clues.low[:, column], clues.total[:, column] / MAX_DEPTH)
        description = f"{SCALES[name].name}normalised values such as TPM or RPKM"
        units = Units(description, False, name, step, none, bool(proven))
        if (
            name == "linear"
            and not proven
            and np.median(clues.total[fractional, 0]) < MAX_DEPTH / 5
        ):
            units = Units("fractional counts", True, name, ones, clues.whole, False)
    stray = clues.filled & clues.varied & fits.any(1) & ~fits[:, column]
    stray &= (stray.mean() > 0.002) & (stated is None)
    return units, stray | (clues.whole & (clues.largest > 1) & (name == "log1p"))


def _lattice_is_telling(fits: np.ndarray, clues: Clues) -> bool:
    """Cells with one or two distinct values fit a lattice by chance, so ask the others too."""
    telling = clues.varied & ~clues.whole
    return not telling.any() or fits[telling].mean() > 0.3


def _scale_of_constant_total(clues: Clues) -> str | None:
    totals = clues.total[~clues.whole]
    constant = np.isclose(totals, np.median(totals, 0), rtol=2e-3).mean(0) > 0.8
    return list(SCALES)[constant.argmax()] if constant.any() else None


def _likely_scale(clues: Clues) -> str:
    largest = clues.largest[~clues.whole]
    # Logarithms squeeze the cells' largest values together. In counts they vary with depth.
    if largest.max() > LARGEST_LOG_VALUE or largest.std() > 0.25 * largest.mean():
        return "linear"
    return "log1p" if largest.max() <= LARGEST_NATURAL_LOG_VALUE else "log2"
