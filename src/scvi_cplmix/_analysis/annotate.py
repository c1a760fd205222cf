"""The only writer of `obs`, `obsm` and `uns`."""

from collections.abc import Iterable
from dataclasses import asdict

import colorcet
import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._analysis import copies, decoding, states
from scvi_cplmix._analysis.per_cell import UNASSIGNED, categorical, per_cell
from scvi_cplmix._features.cells import Cells, group_sums
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.catalogue import Catalogue
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError


def colors(types: Catalogue) -> dict[str, str]:
    """The colour of each type."""
    palette = colorcet.b_glasbey_category10
    return {name: palette[types.leaf_names.index(name) % len(palette)] for name in types.names}


def annotate(fitted: Fitted, reader: CellReader, key: str) -> None:
    """Compute all results, and only then write them."""
    if not isinstance(key, str) or not key or "/" in key or key in ("_index", "pca", "umap"):
        raise InputError(f"`key_added` must be a name of its own with no '/', not {key!r}.")
    names = fitted.types.names
    adata = reader.dataset.adata
    if adata.isbacked and adata.is_view:
        raise InputError("A view of a file cannot take results. Call `.to_memory()` on it.")
    _, (own, runner_up, scores, embedding) = per_cell(
        fitted, reader, None, lambda cells: _annotation(fitted, cells)
    )
    labels = {key: categorical(own, names), f"{key}_runner_up": categorical(runner_up, names)}
    columns = [f"{key}_{score}" for score in ("probability", "agreement", "novelty")]
    obsm = {
        f"X_{key}": np.nan_to_num(embedding),
        f"X_{key}_state": states.positions(fitted, *states.posterior(fitted, reader, None)),
    }
    uns = {
        f"{column}_colors": _palette(fitted.types, values.categories)
        for column, values in labels.items()
    }
    params = _params(fitted)

    for column, values in (labels | dict(zip(columns, scores.T, strict=True))).items():
        adata.obs[column] = values
    adata.obsm.update(obsm)
    adata.uns.update(uns | {key: {"params": params}})
    # scanpy refuses to plot with a dendrogram of labels that are gone.
    drawn = adata.uns.get(f"dendrogram_{key}", {}).get("categories_ordered")
    if drawn is not None and set(drawn) != set(labels[key].categories):
        del adata.uns[f"dendrogram_{key}"]


def _annotation(fitted: Fitted, cells: Cells) -> list[Tensor]:
    catalogue, of_types = fitted.types, fitted.probabilities(cells)
    types = of_types.argmax(1)
    own = catalogue.type_of_leaf[types]
    of_groups = group_sums(of_types.T, catalogue.type_of_leaf, len(catalogue.names)).T
    best_other, runner_up = of_groups.scatter(1, own[:, None], -1).max(1)
    error = (decoding.decoded(fitted, cells, types) - cells.state_features).square().sum(1)
    scores = [
        of_groups.gather(1, own[:, None])[:, 0].clamp_max(1),
        copies.agreement(copies.votes(fitted, cells)),
        error / catalogue.usual_error(types, cells.log_depth),
    ]
    runner_up = runner_up.where(best_other >= 0, UNASSIGNED)
    return [own, runner_up, torch.stack(scores, 1), decoding.embedding(fitted, cells, types)]


def _palette(types: Catalogue, names: Iterable[str]) -> np.ndarray:
    color_of = colors(types)
    return np.array([color_of[name] for name in names], object)


def _params(fitted: Fitted) -> dict[str, object]:
    """Only values that h5ad and zarr can hold."""
    settings = asdict(fitted.settings)
    recipe = settings.pop("recipe")
    params = settings | fitted.schema.setup_args() | {"recipe": _storable(recipe)}
    return _storable(params | {"n_steps": fitted.progress.steps_done})


def _storable(params: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in params.items() if value is not None and value != []}
