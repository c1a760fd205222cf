"""From counts to an annotated h5ad and a UMAP, in the folder given as the argument."""

import sys
from pathlib import Path

import scanpy as sc

from scvi_cplmix import CplMixVI, datasets

adata = datasets.pbmc()
CplMixVI.setup_anndata(adata)
model = CplMixVI(adata)
model.train()
model.annotate(adata)

sc.pp.neighbors(adata, use_rep="X_cplmix", transformer="sklearn")
sc.tl.umap(adata)

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
adata.write_h5ad(folder / "pbmc.h5ad")
panels = {
    "cplmix_coarse": "Coarse",
    "cplmix": "Default",
    "cplmix_fine": "Fine",
    "cell_type": "Labels of Zheng et al.",
}
figure = sc.pl.umap(
    adata, color=list(panels), title=list(panels.values()), ncols=2, return_fig=True
)
figure.savefig(folder / "umap.png", dpi=80, bbox_inches="tight")
for key in ("cplmix_coarse", "cplmix", "cplmix_fine"):
    print(f"{panels[key]} level: {adata.obs[key].nunique()} types")
print(f"Wrote {folder / 'pbmc.h5ad'} and {folder / 'umap.png'}")
