"""Trains further modalities beside the RNA, and weighs what each has to say."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scvi_cplmix._config import COMPONENT_RULE, MIN_CELLS, Settings
from scvi_cplmix._data.dataset import Layout
from scvi_cplmix._discovery import evidence, modalities, partition
from scvi_cplmix._discovery.neighbours import nearest_neighbours
from scvi_cplmix._discovery.partition import Context, Partition, Views
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Companion
from scvi_cplmix._messages import InputError, warn

MIN_WEIGHT, MAX_WEIGHT = 0.05, 4.0


class OtherModality(NamedTuple):
    """One further modality of the training cells."""

    companion: Companion
    present: np.ndarray
    cells: Cells
    """Of those that have it."""
    shared: Tensor
    """For all cells, the axes that the modality has earned in the partition. There may be none."""
    everywhere: Tensor
    """For all cells, its type features."""

    def divide(self, settings: Settings, types: np.ndarray, _: Context) -> np.ndarray:
        """Let the modality's own arms cut the types that the RNA leaves whole."""
        features = self.everywhere
        unseen = evidence.left_out(len(features), settings.n_arms)
        candidates = nearest_neighbours(features, evidence.N_CANDIDATES)
        views = Views(features, [features] * len(unseen), unseen, candidates)
        own = partition.propose(views, COMPONENT_RULE, None, settings.max_types).types
        divided = modalities.divided(types, own, features)
        return divided if divided.max() < settings.max_types else types


def read(fitted: Fitted, layout: Layout, rows: np.ndarray, rna: Cells) -> list[OtherModality]:
    """The other modalities of the cells in `rows`. A first run fits their features."""
    others = []
    for key, measured in layout.modalities.items():
        companion, present = fitted.companions[key], measured.present[rows]
        if present.sum() < MIN_CELLS:
            raise InputError(
                f"Only {present.sum()} training cells have both RNA and {key!r}, and {MIN_CELLS} "
                "are needed."
            )
        values, design = measured.values[rows[present]], layout.design.take(rows[present])
        if fitted.catalogue is None:
            companion.features.fit(values, design)
        cells = companion.features.cells(values, design)[0]
        shared = modalities.shared_axes(rna.type_features[present], cells.type_features)
        if not shared.shape[1]:
            warn(
                f"Cells with similar RNA are no more alike in {key!r} than any others, so it "
                "supports no type. Are its rows in the right order?"
            )
        both = modalities.filled_in(
            torch.cat([shared, cells.type_features], 1), present, rna.type_features
        )
        others.append(
            OtherModality(companion, present, cells, *both.tensor_split([shared.shape[1]], 1))
        )
    return others


def initialise(other: OtherModality, found: Partition) -> None:
    """Start the modality's arms from the shared types."""
    targets = np.where(found.unseen, -1, found.types)[:, other.present]
    other.companion.mixture.initialise(
        other.cells, torch.from_numpy(found.types[other.present]), torch.from_numpy(targets)
    )


def conclude(fitted: Fitted, rna: Cells, other: OtherModality, found: Partition | None) -> None:
    """Weigh the modality by how it helps to find held-out cells' types, and relate the states."""
    companion, own, paired = other.companion, other.cells, rna.take(torch.from_numpy(other.present))
    if found is not None and other.shared.shape[1]:
        reader, labels = (
            torch.from_numpy(x[other.present]) for x in (found.unseen.argmax(0), found.types)
        )
        logits = torch.stack(
            [
                fitted.mixture.log_types_by(reader, paired),
                companion.mixture.log_types_by(reader, own)
                - companion.mixture.log_prior.detach().cpu(),
            ],
            -1,
        ).clamp_min(-30)
        best = minimize(
            lambda x: float(
                torch.nn.functional.cross_entropy(logits @ torch.tensor(x).float(), labels)
            ),
            [0.5, 0.5],
            method="Nelder-Mead",
            bounds=[(0.05, 2), (0, 2)],
            options={"xatol": 0.02, "fatol": 1e-3},
        )
        companion.weight.fill_(float(np.clip(best.x[1] / best.x[0], MIN_WEIGHT, MAX_WEIGHT)))
    (of_rna, rna_rest), (of_own, own_rest) = (
        fitted.mixture.residuals(paired),
        companion.mixture.residuals(own),
    )
    companion.from_rna = _ridge(rna_rest, own.state_features - of_rna @ companion.mixture.centres())
    companion.to_rna = _ridge(own_rest, paired.state_features - of_own @ fitted.mixture.centres())


def _ridge(source: Tensor, target: Tensor) -> Tensor:
    gram = source.T @ source
    return torch.linalg.solve(
        gram + (len(gram) * gram.diagonal().mean() / len(source) + 1e-6) * torch.eye(len(gram)),
        source.T @ target,
    )
