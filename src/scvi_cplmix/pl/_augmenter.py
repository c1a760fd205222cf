"""Whether the augmenter's copies look real and keep their type."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from sklearn.decomposition import PCA

from scvi_cplmix._model import CplMixVI
from scvi_cplmix.pl._canvas import finish, literal, panels

N_SHOWN = 3000
N_PROFILE_GENES = 30
N_HISTOGRAMS = 2


def augmenter(
    model: CplMixVI,
    adata: AnnData | None = None,
    *,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Cells beside their copies, in six panels.

    They show a joint embedding, how far copies move compared with the distance between two cells
    of one type, one cell's profile, and the histograms of two genes.

    Examples
    --------
    >>> scvi_cplmix.pl.augmenter(model)
    """
    rng = np.random.default_rng(0)
    cells, copies = model.get_augmented_latent(adata)
    types = cells.obs["type"].to_numpy(str)
    shown = rng.permutation(len(cells))[:N_SHOWN]
    axes = panels(ax, 4 + N_HISTOGRAMS)
    real, drawn, moved, profile, *histograms = axes

    plane, colors = PCA(2, random_state=0).fit(cells.X[shown]), model.type_colors
    kept = (types == copies.obs["type"].to_numpy(str)).mean()
    for side, panel, title in (
        (cells, real, "Cells"),
        (copies, drawn, f"Copies: {kept:.0%} keep type"),
    ):
        x, y = plane.transform(side.X[shown]).T
        panel.scatter(x, y, 4, [colors[name] for name in types[shown]], lw=0)
        panel.set(title=title, xlabel="PC 1", ylabel="PC 2", xticks=[], yticks=[])
    drawn.set(xlim=real.get_xlim(), ylim=real.get_ylim())

    partners = same_type_partners(types, rng)
    distances = [np.linalg.norm(cells.X - other, axis=1) for other in (cells.X[partners], copies.X)]
    moved.hist(
        distances, 40, histtype="step", color=["0.3", "C1"], label=["cell of its type", "copy"]
    )
    moved.set(title="Distance from a cell to a …", yticks=[])
    moved.legend(frameon=False)

    depth = float(model.module.network.rna.projection.target)
    denoised = model.get_normalized_expression(adata, shown, library_size=depth)
    decoded = pd.DataFrame(np.log1p(denoised)).dropna()
    copied = model.get_augmented_expression(adata, shown).dropna()
    genes = decoded.std().nlargest(N_PROFILE_GENES).index
    order = decoded[genes].iloc[0].sort_values().index
    for table, color, label in ((decoded, "0.3", "cell, decoded"), (copied, "C1", "copy")):
        profile.plot(table[order].iloc[0].to_numpy(), ".-", color=color, label=label)
    profile.set(title="One cell", xlabel="Most variable genes", ylabel="Log expression", xticks=[])
    profile.legend(frameon=False)
    for gene, panel in zip(genes, histograms, strict=False):
        panel.hist(
            [decoded[gene], copied[gene]], 30, histtype="step", color=["0.3", "C1"], log=True
        )
        panel.set(title=literal(gene), xlabel="Log expression", ylabel="Cells")
    return finish(axes, ax, show)


def same_type_partners(types: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each cell, the row of another of its type."""
    partners = np.arange(len(types))
    for name in np.unique(types):
        rows = rng.permutation(np.flatnonzero(types == name))
        partners[rows] = np.roll(rows, 1)
    return partners
