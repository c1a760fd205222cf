"""The only writer of `obs`, `obsm` and `uns`."""

from dataclasses import asdict
from functools import partial

import colorcet
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from scvi_cplmix._analysis import copies, embedding, states, type_tree
from scvi_cplmix._analysis.labels import probabilities
from scvi_cplmix._analysis.per_cell import categorical, per_cell_with_counts
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError
from scvi_cplmix._query import doublets, unknown
from scvi_cplmix._query.reading import PanelReader
from scvi_cplmix._taxonomy.catalogue import Catalogue
from scvi_cplmix._taxonomy.levels import NO_TYPE, LevelKey


def colors(types: Catalogue, level: LevelKey = "default") -> dict[str, str]:
    """The colour of each name. A group of types has its first type's."""
    palette = colorcet.b_glasbey_category10
    tree = types.tree
    cut = types.level(level)
    numbers = []
    for node in cut.nodes:
        if tree.type_of(node) is None:
            node = types.default.nodes[types.default.of_leaf[tree.rows[node]].min()]
        numbers.append(tree.nodes[node].colour)
    return {name: palette[k % len(palette)] for name, k in zip(cut.names, numbers, strict=True)}


def annotate(fitted: Fitted, reader: CellReader, key: str) -> None:
    """Compute all results, and only then write them."""
    if not isinstance(key, str) or not key or "/" in key or key in ("_index", "pca", "umap"):
        raise InputError(f"`key_added` must be a name of its own with no '/', not {key!r}.")
    types = fitted.types
    adata = reader.dataset.source.data
    if adata.isbacked and adata.is_view:
        raise InputError("A view of a file cannot take results. Call `.to_memory()` on it.")
    sample = unknown.sample(reader)
    infer = partial(_annotation, fitted, reader, doublets.fit(fitted, reader, sample))
    _, results = per_cell_with_counts(fitted, reader, None, infer, partial(_without_rna, fitted))
    leaves, runner_up, scores, latent, posterior, log_depth, log_odds, parents = results
    candidate = unknown.find(fitted, reader, sample).of_all_cells(reader)
    candidate[leaves == NO_TYPE] = NO_TYPE
    new_types = [f"new {k}" for k in range(candidate.max(initial=NO_TYPE) + 1)]
    batches = reader.layout.design.groups(fitted.schema.covariates.blocks)
    peers = [types.default.of_cells(leaves), batches]
    doublet_score = doublets.scores(log_odds, parents, log_depth, peers)
    judged = {
        f"{key}_unknown": unknown.is_unknown(candidate, scores[:, 2]),
        f"{key}_candidate": categorical(candidate, new_types),
        f"{key}_doublet_score": doublet_score,
        f"{key}_doublet_of": doublets.named(parents, doublet_score, types.names),
    }
    level_of: dict[str, LevelKey]
    level_of = {key: "default", f"{key}_coarse": "coarse", f"{key}_fine": "fine"}
    cuts = {column: types.level(level) for column, level in level_of.items()}
    labels = {column: categorical(cut.of_cells(leaves), cut.names) for column, cut in cuts.items()}
    labels[f"{key}_runner_up"] = categorical(runner_up, types.names)
    columns = [f"{key}_{score}" for score in ("probability", "agreement", "novelty")]
    obsm = {
        f"X_{key}": np.nan_to_num(latent),
        f"X_{key}_state": states.positions(
            fitted, leaves, states.pooled(fitted, reader, leaves, posterior)
        ),
    }
    uns: dict[str, object] = {
        f"{column}_colors": _palette(colors(types, level_of.get(column, "default")), values)
        for column, values in labels.items()
    }
    for column, cut in cuts.items():
        if len(present := list(labels[column].categories)) > 1:
            uns[f"dendrogram_{column}"] = type_tree.dendrogram(types, cut, column, present)
    params = _params(fitted)

    for column, values in (labels | dict(zip(columns, scores.T, strict=True)) | judged).items():
        adata.obs[column] = values
    # scanpy refuses to plot with a dendrogram of labels that are gone.
    palettes = f"{key}_candidate_colors", f"{key}_doublet_of_colors"
    for stale in (*palettes, *(f"dendrogram_{column}" for column in labels)):
        adata.uns.pop(stale, None)
    adata.obsm.update(obsm)
    adata.uns.update(uns | {key: {"params": params}})


def _annotation(
    fitted: Fitted, reader: CellReader, scorer: doublets.Scorer | None, cells: Cells, counts: Tensor
) -> list[Tensor]:
    level = fitted.types.default
    leaves, of_leaves = fitted.leaves_and_probabilities(cells, level)
    own = level.of_leaf[leaves, None]
    probability, runner_up = _best_two(probabilities(of_leaves, leaves, level), own)
    categories = fitted.types.categories[leaves]
    posterior = fitted.mixture.states(cells, categories)
    agreement = novelty = torch.full_like(probability, torch.nan)
    if not isinstance(reader, PanelReader):
        agreement = copies.agreement(copies.votes(fitted, cells, level))
        decoded = fitted.mixture.decode(categories, posterior[..., 0])
        error = (decoded - cells.state_features).square().sum(1)
        expression = reader.expression(cells, counts)
        novelty = fitted.types.summaries.novelty(leaves, cells.log_depth, expression, error)
    return [
        leaves,
        runner_up,
        torch.stack([probability, agreement, novelty], 1).where(own != NO_TYPE, torch.nan),
        embedding.of_features(fitted, cells.type_features),
        posterior,
        cells.log_depth,
        *doublets.judged(scorer, cells),
    ]


def _without_rna(fitted: Fitted, of_leaves: Tensor) -> list[Tensor]:
    level, leaves = fitted.types.default, of_leaves.argmax(1)
    probability, runner_up = _best_two(
        probabilities(of_leaves, leaves, level), level.of_leaf[leaves, None]
    )
    scores = torch.stack([probability, *torch.full((2, len(leaves)), torch.nan)], 1)
    return [
        leaves,
        runner_up,
        scores,
        embedding.of_features(fitted, fitted.types.summaries.centres[leaves]),
    ]


def _best_two(of_types: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """The probability of each cell's `own` type, and the next most probable type."""
    best_other, runner_up = of_types.scatter(1, own.clamp_min(0), -1).max(1)
    return of_types.gather(1, own.clamp_min(0))[:, 0].clamp_max(1), runner_up.where(
        best_other >= 0, NO_TYPE
    )


def _palette(color_of: dict[str, str], labels: pd.Categorical) -> np.ndarray:
    return np.array([color_of[name] for name in labels.categories], object)


def _params(fitted: Fitted) -> dict[str, object]:
    """Only values that h5ad and zarr can hold."""
    settings = asdict(fitted.settings)
    recipe = settings.pop("recipe")
    params = settings | fitted.schema.setup_args() | {"recipe": _storable(recipe)}
    return _storable(params | {"n_steps": fitted.progress.steps_done})


def _storable(params: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in params.items() if value is not None and value != []}
