"""How types relate to each other, and to other labels."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.cluster import hierarchy

from scvi_cplmix._data.roles import source_of
from scvi_cplmix._model import CplMixVI
from scvi_cplmix.pl._canvas import finish, label_ticks, literal, panel, room_for

MAX_CATEGORIES = 300
N_BINS = 10
INCHES_PER_COUNT = 0.3
MIN_SHARE_SHOWN = 0.005


def taxonomy(model: CplMixVI, *, ax: Axes | None = None, show: bool | None = None) -> Axes | None:
    """The tree of types.

    Examples
    --------
    >>> scvi_cplmix.pl.taxonomy(model)
    """
    linkage, names = model.get_taxonomy(), _in_tree_order(model)
    drawn = panel(ax, (5, room_for(len(names))))
    if len(linkage):
        tree = hierarchy.dendrogram(linkage, no_plot=True)
        for places, heights in zip(tree["icoord"], tree["dcoord"], strict=True):
            drawn.plot(heights, (np.array(places) - 5) / 10, color="0.3", linewidth=1)
    label_ticks(drawn.yaxis, names, model.type_colors)
    drawn.set(xlabel="Height in the tree", xlim=(0, None), ylim=(len(names) - 0.5, -0.5))
    drawn.spines[["top", "right", "left"]].set_visible(False)
    drawn.grid(False)
    return finish(drawn, ax, show)


def consensus(
    model: CplMixVI,
    adata: AnnData | None = None,
    *,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Which types the arms confuse on copies of a cell. Agreement is not accuracy.

    Examples
    --------
    >>> scvi_cplmix.pl.consensus(model)
    """
    names, colors = _in_tree_order(model), model.type_colors
    drawn = _heatmap(model.get_consensus(adata).loc[names, names], ax, "Share of the row")
    label_ticks(drawn.xaxis, names, colors, rotation=90)
    label_ticks(drawn.yaxis, names, colors)
    drawn.set(xlabel="Another arm's type", ylabel="One arm's type")
    return finish(drawn, ax, show)


def compare(
    model: CplMixVI,
    key: str,
    adata: AnnData | None = None,
    *,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """What each type is made of, by the `obs` column `key`. Numbers are cut at their deciles.

    Colour shows the share of the type, and text the number of cells.

    Examples
    --------
    >>> scvi_cplmix.pl.compare(model, "leiden")
    """
    types = model.get_cell_type_assignments(adata)
    column = source_of(model.adata if adata is None else adata).column(key)
    is_quantity = pd.api.types.is_numeric_dtype(column) and (
        column.nunique() > (N_BINS if pd.api.types.is_float_dtype(column) else MAX_CATEGORIES)
    )
    if is_quantity:
        column = pd.qcut(column.astype(float), N_BINS, duplicates="drop")
    counts = pd.crosstab(types.array, column.array)
    table = counts.div(counts.sum(axis=1), axis=0)
    table = table.loc[[name for name in _in_tree_order(model) if name in table.index]]
    if not is_quantity:
        table = table[table.sum().nlargest(MAX_CATEGORIES).index]
        table = table.iloc[:, table.to_numpy().argmax(0).argsort(kind="stable")]
    drawn = _heatmap(table, ax, "Share of the type", INCHES_PER_COUNT)
    counts = counts.loc[table.index, table.columns].to_numpy()
    for row, place in zip(*np.nonzero(table.to_numpy() >= MIN_SHARE_SHOWN), strict=True):
        color = "white" if table.iloc[row, place] > 0.5 else "black"
        drawn.text(place, row, counts[row, place], ha="center", va="center", size=6, color=color)
    label_ticks(drawn.xaxis, table.columns, rotation=90)
    label_ticks(drawn.yaxis, table.index, model.type_colors)
    drawn.set(xlabel=literal(key), ylabel="Type")
    return finish(drawn, ax, show)


def _in_tree_order(model: CplMixVI) -> list[str]:
    linkage, names = model.get_taxonomy(), model.type_names
    return [names[k] for k in hierarchy.leaves_list(linkage)] if len(linkage) else names


def _heatmap(table: pd.DataFrame, ax: Axes | None, meaning: str, per_column: float = 0) -> Axes:
    drawn = panel(
        ax,
        (
            max(room_for(table.shape[1]), per_column * table.shape[1]) + 1.5,
            room_for(table.shape[0]) + 0.8,
        ),
    )
    image = drawn.imshow(table, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    drawn.figure.colorbar(image, ax=drawn, label=meaning, shrink=min(3 / room_for(len(table)), 1))
    drawn.grid(False)
    return drawn
