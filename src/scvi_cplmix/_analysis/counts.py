"""The count model: the rates that a cell's type and state decode to, and the noise around them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis import decoding
from scvi_cplmix._analysis.per_cell import per_cell
from scvi_cplmix._config import positive_number, whole_number
from scvi_cplmix._data.covariates import Keys, as_list
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples

Batches = str | int | Sequence[str | int] | None
CELLS_FOR_DISPERSION = 2000
USUAL_DISPERSION, PRIOR_WEIGHT = 0.1, 20


def shares(fitted: Fitted, cells: Cells, batches: list[int] | None = None) -> Tensor:
    """Each gene's expected share of a cell's counts, in its own batch or on average over `batches`.

    The mean shares of the cell's leaf are scaled by how its decoded expression differs from the
    leaf's.
    """
    rna, summaries, leaves = fitted.network.rna, fitted.types.summaries, fitted.leaves(cells)
    features, corrected = decoding.decoded(fitted, cells, leaves), cells.type_features / rna.scale

    offsets = [rna.offsets(cells)]
    if batches is not None:
        offsets = [
            rna.correction.effect_of(batch, corrected)[:, : features.shape[1]] for batch in batches
        ]
        features = features - (cells.state_features - rna.projected(cells.type_features)) * bool(
            rna.correction.kept[0]
        )
    base = ((summaries.shares + 1e-9) / summaries.decoded_rates)[leaves]
    return torch.stack(
        [
            torch.nn.functional.normalize(base * rna.projection.to_rates(features + offset), 1, 1)
            for offset in offsets
        ]
    ).mean(0)


def normalized(
    fitted: Fitted,
    reader: CellReader,
    indices: ArrayLike | None,
    transform_batch: Batches,
    gene_list: Keys,
    library_size: float | str,
) -> pd.DataFrame:
    """Expected counts at one library size, or with ``"latent"`` at each cell's own."""
    genes, batches = _columns(fitted, gene_list), _batches(fitted, transform_batch)
    size = None if library_size == "latent" else positive_number("library_size", library_size)

    def infer(cells: Cells) -> list[Tensor]:
        return [shares(fitted, cells, batches)[:, genes] * (size or cells.log_depth.exp()[:, None])]

    index, (values,) = per_cell(fitted, reader, indices, infer)
    return pd.DataFrame(values, index, np.array(fitted.schema.genes, object)[genes])


def sample(
    fitted: Fitted,
    reader: CellReader,
    indices: ArrayLike | None,
    transform_batch: Batches,
    gene_list: Keys,
    n_samples: int,
    seed: int,
) -> np.ndarray:
    """Negative binomial counts, as cells by genes, and by samples if there are several."""
    if not fitted.schema.are_counts:
        raise InputError("The model was trained on values such as TPM, so it cannot draw counts.")
    n_samples, rng = whole_number("n_samples", n_samples, 1), np.random.default_rng(seed)
    means = np.nan_to_num(
        normalized(fitted, reader, indices, transform_batch, gene_list, "latent").to_numpy()
    )
    dispersion = dispersions(fitted, reader)[_columns(fitted, gene_list)]
    draws = [
        rng.poisson(rng.gamma(1 / dispersion, means * dispersion)).astype(np.float32)
        for _ in range(n_samples)
    ]
    return draws[0] if n_samples == 1 else np.stack(draws, -1)


def dispersions(fitted: Fitted, reader: CellReader) -> np.ndarray:
    """Each gene's variance beyond Poisson's, over its squared mean, by the method of moments."""
    excess, squares = torch.zeros(2, len(fitted.schema.genes))
    for _, cells, counts in reader.chunks(reader.dataset.sample_rows(CELLS_FOR_DISPERSION)):
        counts = counts.cpu()
        means = shares(fitted, cells) * counts.sum(1, keepdim=True)
        excess += (((counts - means).square() - counts) / (1 + means)).sum(0)
        squares += (means.square() / (1 + means)).sum(0)
    return (
        ((excess + PRIOR_WEIGHT * USUAL_DISPERSION) / (squares + PRIOR_WEIGHT))
        .clamp_min(1e-3)
        .numpy()
    )


def _columns(fitted: Fitted, gene_list: Keys) -> np.ndarray:
    if gene_list is None:
        return np.arange(len(fitted.schema.genes))
    columns = fitted.schema.known_genes.look_up(names := as_list(gene_list))
    if (columns < 0).any():
        raise InputError(
            f"The model does not read {examples(np.array(names)[columns < 0])}; see "
            "`get_var_names()`."
        )
    return columns


def _batches(fitted: Fitted, wanted: Batches) -> list[int] | None:
    if wanted is None:
        return None
    covariates = fitted.schema.covariates
    known, names = (
        covariates.levels.get(covariates.batch_key or "", []),
        [str(x) for x in np.atleast_1d(wanted)],
    )
    if not names or not set(names) <= set(known):
        raise InputError(
            f"`transform_batch` is {wanted!r}, but the model's batches are "
            f"{examples(known, 8) or 'none'}."
        )
    return [known.index(name) for name in names]
