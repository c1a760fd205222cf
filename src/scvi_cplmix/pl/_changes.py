"""What a condition changed."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from scvi_cplmix._model import CplMixVI
from scvi_cplmix.pl._canvas import finish, literal, panel

FDR = 0.05
MARKERS = {
    (False, False): ("o", "neither"),
    (True, False): (">", "abundance"),
    (False, True): ("^", "state"),
    (True, True): ("D", "both"),
}


def changes(
    model: CplMixVI,
    groupby: str,
    adata: AnnData | None = None,
    *,
    paired_by: str | None = None,
    reference: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Each type's change in abundance against the length of its change in state.

    The arguments are those of :meth:`~scvi_cplmix.CplMixVI.differential_abundance`. A point's shape
    says which change has an adjusted p-value under 0.05.

    Examples
    --------
    >>> scvi_cplmix.pl.changes(model, "condition", paired_by="donor")
    """
    state = model.differential_state(groupby, adata, paired_by=paired_by, reference=reference)
    table = model.differential_abundance(
        groupby, adata, paired_by=paired_by, reference=reference
    ).set_index("group", append=True)
    by_type = state.assign(square=state["effect"] ** 2).groupby(["type", "group"])
    table["length"] = np.sqrt(by_type["square"].sum()).reindex(table.index, fill_value=0)
    table["state_changed"] = by_type["pvalue_adj"].min().reindex(table.index) < FDR
    drawn, colors, has_many = (
        panel(ax, (6, 4.5)),
        model.type_colors,
        table.index.unique("group").size > 1,
    )
    for kind, rows in table.groupby([table["pvalue_adj"] < FDR, "state_changed"]):
        marker, label = MARKERS[kind]
        drawn.scatter(
            rows["effect"],
            rows["length"],
            s=45,
            c=[colors[name] for name, _ in rows.index],
            marker=marker,
            zorder=2,
        )
        drawn.scatter([], [], s=30, c="0.4", marker=marker, label=label)
    drawn.hlines(table["length"], table["lower"], table["upper"], "0.8", zorder=1)
    for (name, group), row in table.iterrows():
        drawn.annotate(
            literal(f"{name}: {group}" if has_many else name),
            (row["effect"], row["length"]),
            (4, 4),
            textcoords="offset points",
            size=8,
        )
    drawn.axvline(0, color="0.3", linestyle="--", linewidth=1)
    drawn.set(
        xlabel="Change in abundance (log2)",
        ylabel="Change in state (standard deviations)",
        title=literal(f"Against {table['reference'].iloc[0]}"),
    )
    drawn.legend(title="Significant", frameon=False)
    return finish(drawn, ax, show)
