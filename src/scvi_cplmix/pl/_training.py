"""How training went."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from scvi_cplmix._messages import InputError
from scvi_cplmix._model import CplMixVI
from scvi_cplmix.pl._canvas import finish, literal, panel, panels

N_NAMED = 8
CURVES = {"elbo": "Negative evidence bound", "agreement": "Arms' agreement", "n_types": "Types"}


def history(
    model: CplMixVI, *, ax: Sequence[Axes] | None = None, show: bool | None = None
) -> list[Axes] | None:
    """The evidence bound, the arms' agreement and the number of types, by step, in three panels.

    Examples
    --------
    >>> scvi_cplmix.pl.history(model)
    """
    tables, axes = model.history, panels(ax, len(CURVES))
    for (prefix, title), drawn in zip(CURVES.items(), axes, strict=True):
        names = [name for name in tables if name.startswith(prefix)]
        for name in names:
            drawn.plot(tables[name], marker=".", label=name.rpartition("_")[2])
        if len(names) > 1:
            drawn.legend(frameon=False)
        drawn.set(title=title, xlabel="Step")
    axes[-1].set_ylim(bottom=0)
    axes[-1].yaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(axes, ax, show)


def merges(model: CplMixVI, *, ax: Axes | None = None, show: bool | None = None) -> Axes | None:
    """How the number of types was chosen: the score of each merge, and where merging stopped.

    Open points close to the line are the merges that could have gone either way. They bear the
    names of the types that they would join.

    Examples
    --------
    >>> scvi_cplmix.pl.merges(model)
    """
    table = model.get_merge_scores()
    if table.empty:
        raise InputError("This model has merged nothing, so there is no choice to show.")
    drawn = panel(ax)
    drawn.plot(table["score"], color="0.8", zorder=1)
    for merged, face, label in ((True, "C0", "merged"), (False, "white", "kept apart")):
        scores = table.loc[table["merged"] == merged, "score"]
        drawn.scatter(scores.index, scores, s=18, facecolor=face, edgecolor="C0", label=label)
    for n_left, row in table[~table["merged"] & (table["joins"] != "")].head(N_NAMED).iterrows():
        drawn.annotate(
            literal(row["joins"]),
            (n_left, row["score"]),
            (4, 3),
            textcoords="offset points",
            size=7,
            rotation=40,
        )
    drawn.axhline(0, color="0.3", linestyle="--", label="default threshold")
    drawn.set(xlabel="Groups left after the merge", ylabel="Merge score")
    drawn.set_title(f"{len(model.type_names)} types")
    drawn.xaxis.set_major_locator(MaxNLocator(integer=True))
    drawn.invert_xaxis()
    drawn.legend(frameon=False)
    return finish(drawn, ax, show)
