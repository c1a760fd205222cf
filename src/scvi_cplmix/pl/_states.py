"""What varies inside one type."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib.axes import Axes

from scvi_cplmix._data.covariates import as_list
from scvi_cplmix._data.roles import source_of
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._model import CplMixVI
from scvi_cplmix.pl._canvas import finish, literal, panel, panels

N_GENES = 6


def states(
    model: CplMixVI,
    cell_type: str,
    adata: AnnData | None = None,
    *,
    axes: tuple[int, int] = (0, 1),
    color: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """One type's cells on two of its state `axes`, coloured by a column of `obs` or by a gene.

    Examples
    --------
    >>> scvi_cplmix.pl.states(model, "CD14 monocyte", color="condition")
    """
    inside = _with_a_state(model, adata, cell_type)
    if not inside.any():
        raise InputError(f"No cell has type {cell_type!r}; try {examples(model.type_names)}.")
    table = model.get_state_axes(adata).loc[str(cell_type)]
    if not set(axes) <= set(table.index):
        raise InputError(f"`axes` must be below {len(table)}, the number of states, not {axes}.")
    obs = pd.DataFrame(index=map(str, range(inside.sum())))
    if color is not None:
        source = source_of(model.adata if adata is None else adata)
        is_gene = color not in source.column_names
        obs["color"] = (
            model.get_state_expression(cell_type, adata=adata, genes=color).to_numpy()[:, 0]
            if is_gene
            else source.column(color).array[inside]
        )
    cells = AnnData(obs=obs, obsm={"state": model.get_state(adata, indices=inside)[:, list(axes)]})
    drawn = panel(ax, (5, 4))
    sc.pl.embedding(
        cells,
        "state",
        color=color and "color",
        na_color=model.type_colors[str(cell_type)] if color is None else "lightgray",
        size=min(20_000 / len(cells), 60),
        title=literal(cell_type if color is None else f"{cell_type}: {color}"),
        ax=drawn,
        show=False,
    )
    for axis, index in zip((drawn.xaxis, drawn.yaxis), axes, strict=True):
        share, is_used = table.loc[index, ["variance_explained", "used"]]
        axis.set_label_text(f"State {index} ({share:.0%}{'' if is_used else ', unused'})")
    return finish(drawn, ax, show)


def traversal(
    model: CplMixVI,
    cell_type: str,
    axis: int = 0,
    genes: str | Sequence[str] | None = None,
    *,
    groupby: str | None = None,
    adata: AnnData | None = None,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Decoded expression along a state axis over the observed cells, with a panel for each gene.

    By default it shows the six genes that change most, relative to their spread. With
    `groupby`, the cells of each group have their own colour and their own line of binned means.

    Examples
    --------
    >>> scvi_cplmix.pl.traversal(model, "CD14 monocyte", genes=["ISG15", "IFIT1"])
    """
    decoded = model.get_state_traversal(cell_type, axis)
    observed = model.get_state_expression(cell_type, axis, adata=adata)
    change = (decoded.iloc[-1] - decoded.iloc[0]).abs() / (observed.std(ddof=0) + 0.1)
    names = as_list(genes) or list(change.nlargest(N_GENES).index)
    observed = (
        model.get_state_expression(cell_type, axis, adata=adata, genes=names)
        if genes
        else observed[names]
    )
    axes, groups = panels(ax, len(names)), np.full(len(observed), "observed")
    if groupby is not None:
        inside = _with_a_state(model, adata, cell_type)
        source = source_of(model.adata if adata is None else adata)
        groups = source.column(groupby).to_numpy(str)[inside]
    for (gene, values), name, drawn in zip(observed.items(), names, axes, strict=True):
        for k, (group, own) in enumerate(values.groupby(groups)):
            color = model.type_colors[str(cell_type)] if groupby is None else f"C{k}"
            drawn.scatter(own.index, own, 5, color, alpha=0.4, lw=0, label=literal(group))
            if groupby is not None:
                drawn.plot(own.groupby((2 * own.index.to_numpy()).round() / 2).mean(), color=color)
        if gene in decoded:
            drawn.plot(decoded[gene], color="black", label="decoded")
        drawn.set(title=literal(name), xlabel=f"State {axis}")
    axes[0].set_ylabel("Log expression")
    axes[0].legend(frameon=False, markerscale=2)
    return finish(axes, ax, show)


def _with_a_state(model: CplMixVI, adata: AnnData | None, cell_type: str) -> np.ndarray:
    """A mask of a type's cells, without those that only another modality put there."""
    inside = np.array(model.get_cell_type_assignments(adata) == str(cell_type))
    inside[inside] = np.isfinite(model.get_state(adata, inside)[:, 0])
    return inside
