"""What each further modality says: its support for the types, its markers, states and values."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy import sparse

from scvi_cplmix._analysis import axes, labels
from scvi_cplmix._analysis.per_cell import per_cell
from scvi_cplmix._analysis.sums import Sums, log_normalised
from scvi_cplmix._config import one_of, whole_number
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._data.modalities import Measured
from scvi_cplmix._data.selection import row_numbers
from scvi_cplmix._discovery.labels import cross_table
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Companion
from scvi_cplmix._messages import InputError
from scvi_cplmix._taxonomy.levels import NO_TYPE, Level
from scvi_cplmix._taxonomy.summaries import pooled_axes

DISAGREEMENT = 0.2


def _chosen(fitted: Fitted, reader: CellReader, key: str) -> tuple[Companion, Measured]:
    one_of("modality", key, ("rna", *fitted.companions))
    if key not in reader.layout.modalities:
        raise InputError(f"These data lack the modality {key!r}.")
    return fitted.companions[key], reader.layout.modalities[key]


def support(fitted: Fitted, reader: CellReader, level: Level) -> dict[str, np.ndarray]:
    """For each modality, how well it alone finds each type, and which other it takes it for."""
    types, n_types, columns = level.of_cells(labels.leaves_of(fitted, reader)), len(level.names), {}

    def by_rna(cells: Cells) -> list[torch.Tensor]:
        return [fitted.leaves(cells._replace(evidence=cells.evidence[:, :1]))]

    alone = {"rna": per_cell(fitted, reader, None, by_rna)[1][0]}
    for key, measured in reader.layout.modalities.items():
        companion, alone[key] = fitted.companions[key], np.full(len(types), NO_TYPE)
        if companion.weight > 0:
            log_odds = companion.log_odds(companion.cells(measured, reader.layout.design))
            alone[key][measured.present] = fitted.leaves_without_rna(log_odds).argmax(1)
    for key, leaves in alone.items():
        found = level.of_cells(leaves)
        both = (types != NO_TYPE) & (found != NO_TYPE)
        table = cross_table(types[both], found[both], (n_types, n_types))
        sizes, called = table.sum(1), table.sum(0)
        by_chance = sizes * called / max(both.sum(), 1)
        columns[f"{key}_support"] = (
            (table.diagonal() - by_chance) / ((sizes + called) / 2 - by_chance).clip(1e-9)
        ).clip(0)
        np.fill_diagonal(table, 0)
        columns[f"{key}_confuses_with"] = np.where(
            table.max(1) > DISAGREEMENT * sizes, np.array(level.names, object)[table.argmax(1)], ""
        )
    return columns


def _compared(companion: Companion, measured: Measured, rows: np.ndarray) -> sparse.csr_array:
    """Values that are not negative, and on one scale for all features."""
    values = measured.values[rows]
    if measured.kind != "continuous":
        return log_normalised(
            sparse.csr_array(values if measured.kind == "peaks" else np.nan_to_num(values))
        )
    scaled = np.nan_to_num(
        (values - companion.features.mean.numpy()) * companion.features.weight.numpy()
    )
    return sparse.csr_array(scaled - scaled.min(0, initial=0))


def sums(fitted: Fitted, reader: CellReader, key: str, level: Level) -> tuple[Genes, Sums]:
    """The modality's features, and their sums within types."""
    companion, measured = _chosen(fitted, reader, key)
    types = np.where(measured.present, level.of_cells(labels.leaves_of(fitted, reader)), NO_TYPE)
    values = _compared(companion, measured, rows := np.flatnonzero(types != NO_TYPE))
    return Genes.named(measured.names), Sums.over(
        [(rows, values, values)], types, len(level.names), values.shape[1]
    )


def state(fitted: Fitted, reader: CellReader, key: str, indices: ArrayLike | None) -> np.ndarray:
    """Each cell's position on the axes that its type has in this modality."""
    return _positions(fitted, reader, key)[1][row_numbers(indices, reader.dataset.names)]


def state_features(
    fitted: Fitted, reader: CellReader, key: str, cell_type: str, axis: int
) -> pd.DataFrame:
    """The modality's features, ranked by how closely they follow one of those axes."""
    (companion, measured), (types, positions) = (
        _chosen(fitted, reader, key),
        _positions(fitted, reader, key),
    )
    axis = whole_number("axis", axis, 0, positions.shape[1] - 1)
    rows = np.flatnonzero((types == fitted.types.position(cell_type)) & measured.present)
    if not len(rows):
        raise InputError(f"No cell of type {cell_type!r} has {key!r}.")
    values = _compared(companion, measured, rows).astype(float)
    return axes.ranked(
        values, positions[rows, axis], np.ones(values.shape[1]), Genes.named(measured.names)
    )


def _positions(fitted: Fitted, reader: CellReader, key: str) -> tuple[np.ndarray, np.ndarray]:
    (companion, measured), catalogue, leaves = (
        _chosen(fitted, reader, key),
        fitted.types,
        labels.leaves_of(fitted, reader),
    )
    types, mixture, n_states = (
        catalogue.default.of_cells(leaves),
        companion.mixture,
        fitted.settings.n_states,
    )
    own, categories = companion.cells(measured, reader.layout.design), catalogue.categories
    decoded = mixture.decode(
        of_cells := categories[leaves[measured.present]], mixture.states(own, of_cells)[..., 0]
    )
    centres = mixture.centres()[categories]
    moved = mixture.decode(
        categories.repeat_interleave(n_states), torch.eye(n_states).repeat(len(categories), 1)
    )
    parts = (
        catalogue.summaries.sizes,
        centres,
        moved.view(len(categories), n_states, -1) - centres[:, None],
        torch.ones(len(categories)),
    )
    positions = np.full((len(types), n_states), np.nan, np.float32)
    for k in range(len(catalogue.names)):
        found = pooled_axes(*(part[catalogue.default.of_leaf == k] for part in parts))
        change = companion.features.to_measured(found.steps) - companion.features.mean
        inside = decoded[torch.from_numpy(types[measured.present] == k)]
        positions[(types == k) & measured.present] = found.oriented(change).positions(inside)
    return types, positions


def predict(
    fitted: Fitted, reader: CellReader, key: str, indices: ArrayLike | None
) -> pd.DataFrame:
    """A modality from the RNA, or the reverse: the types' centres, moved by the state."""
    one_of("modality", key, ("rna", *fitted.companions) if fitted.companions else ())
    if key != "rna":
        companion = fitted.companions[key]

        def infer(cells: Cells) -> list[torch.Tensor]:
            of_types, rest = fitted.mixture.residuals(cells)
            return [
                companion.features.to_measured(
                    of_types @ companion.mixture.centres() + rest @ companion.from_rna
                )
            ]

        index, (values,) = per_cell(fitted, reader, indices, infer)
        return pd.DataFrame(values, index, fitted.schema.modality_features[key])
    total, n_sources = (
        torch.zeros(reader.dataset.n_cells, fitted.projection.n_features),
        np.zeros(reader.dataset.n_cells),
    )
    for name, measured in reader.layout.modalities.items():
        companion = fitted.companions[name]
        of_types, rest = companion.mixture.residuals(
            companion.cells(measured, reader.layout.design)
        )
        total[measured.present] += of_types @ fitted.mixture.centres() + rest @ companion.to_rna
        n_sources += measured.present
    rows = row_numbers(indices, reader.dataset.names)
    features = total[rows] / torch.from_numpy(n_sources[rows, None]).float()
    return pd.DataFrame(
        fitted.projection.to_expression(features).numpy(),
        reader.dataset.names[rows],
        fitted.schema.genes,
    )
