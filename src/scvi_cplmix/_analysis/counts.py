"""Denoised expression and drawn counts, from the arms' decoders."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scvi_cplmix._analysis import gaussian_counts
from scvi_cplmix._analysis.other_genes import OtherGenes
from scvi_cplmix._analysis.per_cell import per_chunk
from scvi_cplmix._analysis.prediction import predicted
from scvi_cplmix._analysis.transfer import Batches, Setting, Transfer, batch_numbers
from scvi_cplmix._config import positive_number, whole_number
from scvi_cplmix._data.covariates import Keys, as_list
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.count_model import CELLS_PER_DECODING, CountModel
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._query.reading import PanelReader


class Readers(NamedTuple):
    """The cells to denoise, and a way to the training cells if the model still has them."""

    given: CellReader
    training: Callable[[], CellReader | None] = lambda: None


def normalized(
    fitted: Fitted,
    readers: Readers,
    indices: ArrayLike | None,
    transform_batch: Batches,
    gene_list: Keys,
    library_size: float | str,
    n_draws: int = 0,
) -> tuple[pd.Index, pd.Index, np.ndarray]:
    """Cells, genes, and the expected counts as cells by draws by genes.

    With no draws there is one result, at the mean of q(z|x).
    """
    size = None if library_size == "latent" else positive_number("library_size", library_size)
    genes = fitted.schema.genes if gene_list is None else as_list(gene_list)
    readers = readers._replace(training=cache(readers.training))
    is_lacking = _are_lacking(fitted, readers, genes)
    if not is_lacking.any():
        return _decoded(fitted, readers, indices, transform_batch, gene_list, size, n_draws)
    typed = np.array(genes, object)
    index, names, values = predicted(fitted, readers.given, indices, list(typed[is_lacking]), size)
    if n_draws or transform_batch is not None:
        raise InputError(
            f"{examples(names)} come from the reference's profiles, as do all genes of a panel. "
            "These take no `transform_batch` or `n_samples`."
        )
    if is_lacking.all():
        return index, names, values[:, None]
    _, own, decoded = _decoded(fitted, readers, indices, None, list(typed[~is_lacking]), size, 0)
    order = is_lacking.argsort(kind="stable").argsort()
    return index, own.append(names)[order], np.dstack([decoded, values[:, None]])[..., order]


def _are_lacking(fitted: Fitted, readers: Readers, genes: list[str]) -> np.ndarray:
    """A mask of the genes that can be neither decoded, nor fitted to any data at hand."""
    if isinstance(readers.given, PanelReader):
        return np.ones(len(genes), bool)
    is_lacking = fitted.schema.known_genes.look_up(genes) < 0
    if is_lacking.any():
        for reader in filter(None, (readers.given, readers.training())):
            is_lacking &= reader.dataset.genes.look_up(genes) < 0
        is_lacking &= fitted.types.profiles.genes.look_up(genes) >= 0
    return is_lacking


def _decoded(
    fitted: Fitted,
    readers: Readers,
    indices: ArrayLike | None,
    transform_batch: Batches,
    gene_list: Keys,
    size: float | None,
    n_draws: int,
) -> tuple[pd.Index, pd.Index, np.ndarray]:
    reader = readers.given.in_chunks_of(CELLS_PER_DECODING)
    batches, model = batch_numbers(fitted, transform_batch), fitted.projection
    transfer = Transfer(fitted, reader, batches)
    names, columns, others = _genes(fitted, readers, gene_list, batches)
    if n_draws:
        model = fitted.count_model("Drawing codes")

    def infer(rows: np.ndarray, cells: Cells, counts: Tensor) -> list[Tensor]:
        depth = size or model.depth(counts, reader.missing).cpu()[:, None, None]
        if not isinstance(model, CountModel):
            return [gaussian_counts.shares(fitted, cells, batches)[:, None, columns] * depth]
        posterior = model.posterior(counts, reader.missing)
        draws = posterior.sample([n_draws]) if n_draws else [posterior.loc]
        settings = list(transfer.settings(rows, cells))
        shares = [
            torch.stack([_shares(model, others, z, there) for there in settings]).mean(0)[
                :, columns
            ]
            for z in draws
        ]
        return [torch.stack(shares, 1) * depth]

    index, (values,) = per_chunk(fitted, reader, indices, infer)
    return index, names, values


def table(
    fitted: Fitted,
    readers: Readers,
    indices: ArrayLike | None,
    transform_batch: Batches,
    gene_list: Keys,
    library_size: float | str,
    n_samples: int,
    return_mean: bool,
) -> pd.DataFrame | np.ndarray:
    """:func:`normalized` in scvi-tools' forms: cells by genes, or samples by cells by genes."""
    n_draws = 0 if whole_number("n_samples", n_samples, 1) == 1 else n_samples
    cells, genes, values = normalized(
        fitted, readers, indices, transform_batch, gene_list, library_size, n_draws
    )
    if n_draws and not return_mean:
        return values.swapaxes(0, 1)
    return pd.DataFrame(values.mean(1) if n_draws else values[:, 0], cells, genes)


def likelihood_parameters(
    fitted: Fitted, reader: CellReader, indices: ArrayLike | None, n_samples: int, give_mean: bool
) -> dict[str, np.ndarray]:
    """The mean and the inverse dispersion of each count."""
    model = fitted.count_model("`get_likelihood_parameters`")
    reader.require_model_genes("`get_likelihood_parameters`")
    means = np.asarray(
        table(fitted, Readers(reader), indices, None, None, "latent", n_samples, give_mean)
    )
    return {"mean": means, "dispersions": np.broadcast_to(_shape(model), means.shape).copy()}


def sample(
    fitted: Fitted,
    readers: Readers,
    indices: ArrayLike | None,
    transform_batch: Batches,
    gene_list: Keys,
    n_samples: int,
    seed: int,
) -> np.ndarray:
    """Negative binomial counts, as cells by genes, and by samples if there are several."""
    readers.given.require_model_genes("Drawing counts")
    if not fitted.schema.are_counts:
        raise InputError("The model was trained on values such as TPM, so it cannot draw counts.")
    n_samples, rng = whole_number("n_samples", n_samples, 1), np.random.default_rng(seed)
    expected = normalized(fitted, readers, indices, transform_batch, gene_list, "latent")[2]
    means, model = np.nan_to_num(expected[:, 0]), fitted.projection
    shape = (
        _shape(model)
        if isinstance(model, CountModel)
        else gaussian_counts.shape(fitted, readers.given)
    )
    # Genes that the model does not read have the place -1, and the median dispersion.
    shape = np.append(shape, np.median(shape))[_own_columns(fitted, gene_list)]
    draws = [
        rng.poisson(rng.gamma(shape, means / shape)).astype(np.float32) for _ in range(n_samples)
    ]
    return draws[0] if n_samples == 1 else np.stack(draws, -1)


def genes_to_draw(fitted: Fitted, reader: CellReader) -> Keys:
    """The columns of the reader's AnnData, if the model can denoise genes that it does not read."""
    if not isinstance(fitted.projection, CountModel):
        return None
    columns = pd.Index(reader.dataset.source.rna.var_names)
    unfit = columns[columns.duplicated() | ~columns.isin(reader.dataset.genes.names)]
    if len(unfit):
        raise InputError(
            f"Counts cannot be drawn for every column of the data: {examples(unfit)} are repeated, "
            "or were set aside as no genes. Pass a `gene_list`, or data without them."
        )
    return list(columns)


def _shape(model: CountModel) -> np.ndarray:
    return model.arms.shape.detach().log().mean(0)[0].exp().numpy()


def _shares(model: CountModel, others: OtherGenes | None, z: Tensor, setting: Setting) -> Tensor:
    """The arms' mean share of each of the model's genes, followed by that of the `others`."""
    shift = model.offsets_of(setting.design) + setting.move @ model.logit_readout
    shares = model.shares(z, shift).mean(0)
    if others is None:
        return shares
    codes = model.codes(z).mean(0) + setting.move
    return torch.cat([shares, others.shares(codes, setting.design)], 1)


def _own_columns(fitted: Fitted, gene_list: Keys) -> np.ndarray:
    if gene_list is None:
        return np.arange(len(fitted.schema.genes))
    return fitted.schema.known_genes.look_up(as_list(gene_list))


def _genes(
    fitted: Fitted, readers: Readers, gene_list: Keys, batches: list[int] | None
) -> tuple[pd.Index, np.ndarray, OtherGenes | None]:
    """The genes' names, their places among the model's and the others, and a model of those."""
    columns, names = _own_columns(fitted, gene_list), pd.Index(fitted.schema.genes, dtype=object)
    if (columns >= 0).all():
        return names[columns], columns, None
    typed = np.array(as_list(gene_list), object)[columns < 0]
    teacher = readers.training()
    if teacher is None or (teacher.dataset.genes.look_up(typed) < 0).any():
        teacher = readers.given
    in_data = teacher.dataset.genes.look_up(typed)
    if (in_data < 0).any():
        raise InputError(f"The data have no gene {examples(typed[in_data < 0])}.")
    others = OtherGenes.fit(fitted.count_model("Denoising other genes"), teacher, in_data, batches)
    columns[columns < 0] = len(names) + np.arange(len(in_data))
    return names.append(teacher.dataset.genes.names[in_data])[columns], columns, others
