"""What analysts run today: Leiden, k-means, scVI then Leiden, and BANKSY."""

from functools import partial

import numpy as np
import scanpy as sc
from anndata import AnnData
from sklearn.cluster import KMeans

N_GENES = 2000


def variable_genes(adata: AnnData) -> np.ndarray:
    """A mask of the 2,000 `seurat_v3` genes, or of all genes in a smaller panel."""
    if adata.n_vars <= N_GENES:
        return np.ones(adata.n_vars, bool)
    chosen = np.asarray((adata.X > 0).sum(0)).ravel() >= 3
    choose = partial(
        sc.pp.highly_variable_genes,
        adata[:, chosen].copy(),
        flavor="seurat_v3",
        n_top_genes=N_GENES,
        inplace=False,
    )
    try:
        table = choose()
    except ValueError:  # in very shallow data, too many genes tie for the usual span of its loess
        table = choose(span=1)
    chosen[chosen] = table["highly_variable"]
    return chosen


def principal_components(adata: AnnData, batch_key: str | None, seed: int) -> np.ndarray:
    """50 components of the log-normalised variable genes, after Harmony if there are batches."""
    genes = variable_genes(adata)
    logged = AnnData(adata.X.astype(np.float32))
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    n_comps = min(50, int(genes.sum()) - 1, adata.n_obs - 1)
    components = sc.pp.pca(logged.X[:, genes], n_comps=n_comps, random_state=seed)
    if batch_key is None:
        return components
    import harmonypy

    return harmonypy.run_harmony(
        components, adata.obs, batch_key, random_state=seed, verbose=False
    ).Z_corr


class Leiden:
    """Leiden on the 15-neighbour graph of an embedding."""

    def __init__(self, embedding: np.ndarray, seed: int):
        self.seed = seed
        self.cells = AnnData(np.asarray(embedding, np.float32))
        # The exact search: pynndescent 0.8.2 fails on large data under scanpy 1.11.
        sc.pp.neighbors(self.cells, use_rep="X", transformer="sklearn", random_state=seed)

    def at(self, resolution: float = 1.0) -> np.ndarray:
        """The labels at one resolution."""
        sc.tl.leiden(
            self.cells,
            resolution=resolution,
            flavor="igraph",
            n_iterations=2,
            random_state=self.seed,
        )
        return self.cells.obs["leiden"].cat.codes.to_numpy()

    def with_count(self, n_types: int) -> np.ndarray:
        """Bisect the resolution until there are `n_types` clusters, or as near as it gets."""
        low, high, tried = 1e-3, 50.0, []
        for _ in range(16):
            middle = np.sqrt(low * high)
            tried.append(self.at(middle))
            count = tried[-1].max() + 1
            if count == n_types:
                break
            low, high = (middle, high) if count < n_types else (low, middle)
        return min(tried, key=lambda labels: abs(int(labels.max()) + 1 - n_types))


def kmeans(embedding: np.ndarray, n_types: int, seed: int) -> np.ndarray:
    """The best of ten k-means starts, by inertia."""
    return KMeans(n_types, n_init=10, random_state=seed).fit_predict(embedding)


def banksy_components(adata: AnnData, seed: int) -> np.ndarray:
    """20 components of BANKSY's matrix, with 18 neighbours and λ = 0.8, its setting for domains."""
    from banksy.embed_banksy import generate_banksy_matrix
    from banksy.initialize_banksy import initialize_banksy

    scaled = adata.copy()
    scaled.X = scaled.X.astype(np.float32)
    sc.pp.normalize_total(scaled)
    scaled = scaled[:, variable_genes(adata)].copy()
    no_plots = dict.fromkeys(("plt_edge_hist", "plt_nbr_weights", "plt_theta"), False)
    weights = initialize_banksy(scaled, ("x", "y", "spatial"), 18, **no_plots)
    matrix = generate_banksy_matrix(scaled, weights, [0.8], max_m=1, verbose=False)[1]
    return sc.pp.pca(np.asarray(matrix.X), n_comps=20, random_state=seed)


def scvi_latent(adata: AnnData, batch_key: str | None, seed: int) -> np.ndarray:
    """The latent space of scVI, trained on the variable genes with all its defaults."""
    import scvi

    scvi.settings.seed = seed
    subset = adata[:, variable_genes(adata)].copy()
    scvi.model.SCVI.setup_anndata(subset, batch_key=batch_key)
    model = scvi.model.SCVI(subset)
    model.train(enable_progress_bar=False)
    return model.get_latent_representation()


def scranpy_clusters(adata: AnnData, n_threads: int = 2) -> np.ndarray:
    """Variable genes, 25 components, the shared-neighbour graph and the default clustering."""
    import scranpy

    counts = adata.X.T
    depth = np.asarray(counts.sum(0), float).ravel()
    logged = scranpy.normalize_counts(counts, scranpy.center_size_factors(depth))
    residuals = scranpy.model_gene_variances(logged, num_threads=n_threads)["statistics"][
        "residual"
    ]
    genes = scranpy.choose_highly_variable_genes(residuals, top=N_GENES)
    components = scranpy.run_pca(logged[genes, :], number=25, num_threads=n_threads)["components"]
    graph = scranpy.build_snn_graph(components, num_threads=n_threads)
    return np.asarray(scranpy.cluster_graph(graph)["membership"])
