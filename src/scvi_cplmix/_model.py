"""`CplMixVI`: the signatures and their documentation. The work is done in the folders."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pprint import pprint
from typing import Any, Literal, NoReturn, Self, overload

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from numpy.typing import ArrayLike
from scvi.model.base import BaseModelClass

from scvi_cplmix import _scvi
from scvi_cplmix._analysis import (
    annotate,
    axes,
    batches,
    bounds,
    connectivity,
    copies,
    counts,
    embedding,
    labels,
    markers,
    matching,
    modalities,
    naming,
    report,
    states,
    type_tree,
)
from scvi_cplmix._analysis.transfer import Batches
from scvi_cplmix._config import Recipe, Settings
from scvi_cplmix._data import setup
from scvi_cplmix._data.covariates import Keys
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.orthologs import Orthologs
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import run, splitting
from scvi_cplmix._io import pickling
from scvi_cplmix._io.folder import Folder
from scvi_cplmix._messages import InputError
from scvi_cplmix._query import adaptation, reading
from scvi_cplmix._statistics import changes, pseudobulk
from scvi_cplmix._taxonomy import edits, levels
from scvi_cplmix._taxonomy.levels import LevelKey
from scvi_cplmix._taxonomy.tree import Tree
from scvi_cplmix._train.options import Options


class CplMixVI(BaseModelClass):
    """Finds discrete cell types, and the continuous states within them.

    Several VAEs, the arms, each learn the counts of their own share of the cells. The types are
    what they agree on. Each then sees its own learned copy of a cell, and they train
    towards one labelling.

    Parameters
    ----------
    adata
        Data that went through :meth:`setup_anndata`.
    n_types
        Exactly this many types. By default their number is found.
    max_types
        A ceiling on the number of types. By default there is only the limit of 5,000.
    n_arms
        The number of arms: 5 by default, and 2 in the paper's recipe. One is the control.
    n_states
        Dimensions of the state: 5 by default, and 2 in the paper's recipe.
    recipe
        ``"default"``, ``"paper"`` or a :class:`~scvi_cplmix.Recipe`.
    graph_prior
        What linked cells share, given a `graph_key`: their ``"state"`` (the default), their state
        with a learned correlation for each pair (``"state_pairwise"``), or their ``"type"``.
    seed
        On a CPU, the same seed gives the same labels.

    Examples
    --------
    >>> CplMixVI.setup_anndata(adata, layer="counts", batch_key="library")
    >>> model = CplMixVI(adata)
    >>> model.train()
    >>> adata.obs["type"] = model.get_cell_type_assignments()
    """

    _fitted: Fitted
    _dataset: Dataset | None

    def __init__(
        self,
        adata: AnnData,
        n_types: int | None = None,
        *,
        max_types: int | None = None,
        n_arms: int | None = None,
        n_states: int | None = None,
        recipe: Literal["default", "paper"] | Recipe = "default",
        graph_prior: Literal["state", "state_pairwise", "type"] | None = None,
        seed: int = 0,
    ):
        dataset, schema = setup.recall(adata)
        settings = Settings.chosen(n_types, max_types, n_arms, n_states, recipe, graph_prior, seed)
        self._start(Fitted.untrained(schema, settings, dataset), dataset)

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
        batch_key: str | None = None,
        categorical_covariate_keys: Keys = None,
        continuous_covariate_keys: Keys = None,
        mask_var: str | ArrayLike | None = None,
        *,
        state_covariate_keys: Keys = None,
        graph_key: str | None = None,
        use_raw: bool = False,
        units: str | None = None,
        modality_keys: Mapping[str, str] | None = None,
        sample_key: str | None = None,
        labels_key: str | None = None,
        unlabeled_category: str | int | None = None,
    ) -> None:
        """Check the data, tell its units and choose the genes. `adata` is not changed.

        Parameters
        ----------
        adata
            Cells by genes: counts, CPM, TPM or log-normalised values, in memory or on disk.
        layer
            The layer to read. By default, `X`.
        batch_key, categorical_covariate_keys, continuous_covariate_keys
            Columns of `obs` whose effects are removed from both type and state.
        mask_var
            The genes to use, as a column of `var` or a boolean array. By default they are
            ``var["highly_variable"]`` if it exists, and otherwise the 2,000 most variable.
        state_covariate_keys
            Columns of `obs`, such as a treatment, that must not split types but stay in the state.
        graph_key
            A matrix in `obsp` that links cells, such as spatial neighbours.
        use_raw
            Read ``adata.raw``.
        units
            What the values are, if they cannot be told: ``"counts"``, or normalised values that are
            ``"linear"``, ``"log1p"``, ``"log2"``, ``"log10"``, ``"sqrt"``, ``"arcsinh"`` or
            ``"log1p_twice"``.
        modality_keys
            Further measurements of the cells: from a key of `obsm` to its kind, ``"protein"`` or
            ``"peaks"`` for counts, or ``"continuous"``. If `obsm` lacks the key ``"protein"`` or
            ``"peaks"``, it means the features that `var` marks as such.
        sample_key
            The column of `obs` that names the biological replicate: the unit of every test.
        labels_key, unlabeled_category
            A column of `obs` with the types that you know, and its value for all other cells.
            Missing values and words such as ``"NA"`` or ``"unknown"`` count as unlabelled too.
            Unlabelled cells may still form new types.

        Examples
        --------
        >>> CplMixVI.setup_anndata(adata, batch_key="donor", state_covariate_keys="condition")
        """
        setup.remember_anndata(
            adata,
            batch_key=batch_key,
            categorical_covariate_keys=categorical_covariate_keys,
            continuous_covariate_keys=continuous_covariate_keys,
            state_covariate_keys=state_covariate_keys,
            layer=layer,
            use_raw=use_raw,
            units=units,
            mask_var=mask_var,
            graph_key=graph_key,
            modality_keys=modality_keys,
            sample_key=sample_key,
            labels_key=labels_key,
            unlabeled_category=unlabeled_category,
        )

    @classmethod
    def setup_mudata(
        cls,
        mdata: MuData,
        modality_keys: Mapping[str, str] | None = None,
        *,
        rna_key: str | None = None,
        layer: str | None = None,
        **options: Any,
    ) -> None:
        """:meth:`setup_anndata` for a MuData. Modalities may hold other cells, in any order.

        Parameters
        ----------
        mdata
            It is not changed. All methods take such a MuData in place of an AnnData.
        modality_keys
            From a modality to its kind. By default names such as ``"prot"``, ``"adt"`` or
            ``"atac"`` tell their kinds, and hashtags and modalities with no features are left out.
        rna_key
            The RNA's modality. By default ``"rna"`` or ``"gex"``.
        layer
            The layer to read, in each modality that has it.
        options
            The other arguments of :meth:`setup_anndata`. Columns and graphs are sought in the
            MuData, and then in each modality. ``"rna:batch"`` names one modality's own.

        Examples
        --------
        >>> CplMixVI.setup_mudata(mdata, batch_key="donor")
        """
        setup.remember_mudata(mdata, rna_key, modality_keys, layer, **options)

    def train(
        self,
        max_epochs: int | None = None,
        *,
        max_steps: int | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = 1,
        train_size: float | None = None,
        validation_size: float | None = None,
        batch_size: int | None = None,
        early_stopping: bool = False,
        plan_kwargs: dict[str, float] | None = None,
        checkpoint_dir: str | PathLike[str] | None = None,
        enable_progress_bar: bool = True,
        **trainer_kwargs: Any,
    ) -> None:
        """Train the augmenter and the arms, and find the types.

        A second call goes on from where the first one ended, or was interrupted. After
        :meth:`load_query_data` it adds the query's new types, and changes no other: the budget is
        then that of their borders, and a checkpoint is written at the end.

        Parameters
        ----------
        max_epochs, max_steps
            The budget of this call, in passes over the training cells or in steps. By default it
            is the recipe's, or what an interrupted run had left. The default recipe takes one pass,
            but from 40 to 150 steps. Before them, the first call lets each arm learn the counts,
            for the recipe's `n_count_steps`.
        accelerator, devices
            Where to train, as in Lightning. Several devices share the budget, unless it is
            `max_steps`.
        train_size, validation_size
            Shares of the cells to learn from and to evaluate on. By default none are held out.
        batch_size
            Cells in each step, for each process.
        early_stopping
            Stop once the coupled arms' evidence bound no longer improves.
        plan_kwargs
            ``{"lr": ...}`` sets the learning rate.
        checkpoint_dir
            Save the model there once a minute. To resume, :meth:`load` it and call :meth:`train`.
        enable_progress_bar
            Show the time left, the types in use and the arms' agreement.
        trainer_kwargs
            Passed to :class:`~lightning.pytorch.trainer.trainer.Trainer`, such as `strategy`.

        Examples
        --------
        >>> model.train()
        >>> model.train(accelerator="gpu", devices=4, strategy="ddp")
        """
        options = Options(
            max_epochs,
            max_steps,
            train_size,
            validation_size,
            batch_size,
            early_stopping,
            plan_kwargs or {},
            checkpoint_dir,
            enable_progress_bar,
            {"accelerator": _scvi.chosen_accelerator(accelerator), "devices": devices}
            | trainer_kwargs,
        )
        run.train(self._fitted, self._data(None), options, self._adopt)

    def annotate(
        self,
        adata: AnnData | None = None,
        key_added: str = "cplmix",
        *,
        orthologs: Orthologs = None,
    ) -> None:
        """Write types, their certainty, the embedding and the state. If it fails, it writes none.

        Parameters
        ----------
        adata
            Any cells. By default, the model's. The matrix is left alone.
        key_added
            The name in all keys that are written, which :doc:`/keys` lists.
        orthologs
            For cells of another species: a table with a column of their genes and one of the
            reference's, or a dict from one to the other. See :doc:`/mapping`.

        Examples
        --------
        >>> model.annotate(adata)
        >>> sc.pp.neighbors(adata, use_rep="X_cplmix")
        """
        annotate.annotate(self._fitted, self._read(adata, None, orthologs), key_added)

    @overload
    def get_cell_type_assignments(
        self,
        adata: AnnData | None = ...,
        indices: ArrayLike | None = ...,
        soft: Literal[False] = ...,
        *,
        batch_size: int | None = ...,
        level: LevelKey = ...,
        n_types: int | None = ...,
        orthologs: Orthologs = ...,
    ) -> pd.Series: ...
    @overload
    def get_cell_type_assignments(
        self,
        adata: AnnData | None = ...,
        indices: ArrayLike | None = ...,
        *,
        soft: Literal[True],
        batch_size: int | None = ...,
        level: LevelKey = ...,
        n_types: int | None = ...,
        orthologs: Orthologs = ...,
    ) -> pd.DataFrame: ...
    def get_cell_type_assignments(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        soft: bool = False,
        *,
        batch_size: int | None = None,
        level: LevelKey = "default",
        n_types: int | None = None,
        orthologs: Orthologs = None,
    ) -> pd.Series | pd.DataFrame:
        """Each cell's type, by the arms' mean q(c|x).

        Parameters
        ----------
        adata
            Any cells. Genes are matched by name, and may be a small panel. Batches may be new.
            By default, the model's.
        indices
            Positions in any order, or a boolean mask.
        soft
            Return the probability of each type.
        batch_size
            The most cells to read at once. It changes no result.
        level
            ``"coarse"``, ``"default"``, ``"fine"``, or a number of groups from 1 to that of the
            fine level. All are nested cuts of one tree. Until you name them, a class of several
            types is ``"class 0"``, and the fine types of ``"3"`` are ``"3_a"`` and ``"3_b"``.
        n_types
            The same as a number for `level`.
        orthologs
            As in :meth:`annotate`.

        Returns
        -------
        A categorical series, or with `soft` a frame of cells by types, indexed by `obs_names`.
        Types are numbered by size until :meth:`rename_types` names them. Cells with no counts in
        the model's genes are NaN.

        Examples
        --------
        >>> adata.obs["type"] = model.get_cell_type_assignments()
        >>> adata.obs["lineage"] = model.get_cell_type_assignments(level="coarse")
        """
        if n_types is not None and level != "default":
            raise InputError("Pass `level` or `n_types`, not both.")
        cut = self._fitted.types.level(level if n_types is None else n_types)
        reader = self._read(adata, batch_size, orthologs)
        return labels.assignments(self._fitted, reader, indices, cut, soft)

    @property
    def type_names(self) -> list[str]:
        """The names of the types, in the order of every output. Empty before training."""
        return list(self._fitted.types.names) if self.is_trained else []

    @property
    def type_colors(self) -> dict[str, str]:
        """The colour of each type, as :meth:`annotate` and all plots use it."""
        return annotate.colors(self._fitted.types) if self.is_trained else {}

    def rename_types(self, names: Mapping[Any, str]) -> None:
        """Name types, classes or fine types. The names are saved, and used by every method.

        Parameters
        ----------
        names
            From present names, or the ids of :meth:`get_type_tree`, to new names. Types that get
            the same name become one. A type's first number always works as a key, which lets you
            part them again.

        Examples
        --------
        >>> model.rename_types({"0": "CD4 T", "class 0": "Lymphoid", "0_b": "Treg"})
        """
        self._edit(edits.renamed(self._fitted.types.tree, names))

    def merge_types(self, types: Iterable[str] | str, name: str | None = None) -> None:
        """Make one type of several. They stay in the tree beneath it, under any names they have.

        Parameters
        ----------
        types
            Types, or groups of them such as a class.
        name
            Of the new type. By default, that of the first of them in :attr:`type_names`, whose
            colour and class it takes. If a node holds just these types, it becomes the type.

        Examples
        --------
        >>> model.merge_types(["0", "3"], "T cell")
        """
        self._edit(edits.merged(self._fitted.types.tree, types, name))

    def split_type(self, name: str, n_types: int | None = None) -> pd.DataFrame:
        """Look again inside one type, with genes and components chosen there, and divide it.

        All other types keep their cells, names and colours. The type stays in the tree as the
        group of its parts, so ``merge_types(name, name)`` joins them again.

        Parameters
        ----------
        name
            The type. Its parts are named ``"<name>_0"``, ``"<name>_1"`` and so on, by size.
        n_types
            This many parts, however weak. By default the arms decide, and unless they support two
            parts the type stays whole, with a warning.

        Returns
        -------
        For each part, ``n_cells``, its ``stability`` as in :meth:`get_type_report`, and whether
        that makes it ``supported``. In a type of over 10,000 cells, ``n_cells`` is an estimate.

        Examples
        --------
        >>> model.split_type("T cell")
        """
        edited, parts = splitting.split(self._fitted, self._read(None), name, n_types)
        self._adopt(edited.revised())
        return parts

    def drop_types(self, names: str | Iterable[str]) -> None:
        """Mark types as junk. Their cells, also in new data, get no type, no markers and no state.

        :meth:`rename_types` brings a dropped type back.

        Examples
        --------
        >>> model.drop_types(model.get_type_report().query("doublet").index)
        """
        self._edit(edits.without(self._fitted.types.tree, names))

    def name_types(
        self, markers: Mapping[str, Iterable[str] | str], *, merge: bool = False
    ) -> pd.DataFrame:
        """Name the types that clearly match some markers. Those that you named stay as they are.

        Parameters
        ----------
        markers
            From names to genes, given by name, symbol or id.
        merge
            Types that match one name become one. By default they stay apart, as ``"B_0"`` and
            ``"B_1"``, and a node of the tree that holds just those is named ``"B"``.

        Returns
        -------
        One row for each type, under its name before this call. ``score`` is from 0 to 1: how near
        the markers of the ``best_match`` come to their highest level in any type. A type is
        ``named`` if that is at least 0.5, and 0.25 above the ``runner_up``.

        Examples
        --------
        >>> model.name_types({"B cell": ["MS4A1", "CD79A"], "NK cell": ["GNLY", "NKG7"]})
        """
        tree, evidence = naming.by_markers(self._fitted, self._read(None), markers, merge)
        self._edit(tree)
        return evidence

    def get_type_tree(self, adata: AnnData | None = None) -> pd.DataFrame:
        """One row for each node of the tree, from the root down to the fine types.

        Returns
        -------
        Indexed by the nodes' ids, which no edit, save or further training changes.

        ``name``, ``parent``
            What the node is called, and the id of the one above it. The root's is empty.
        ``coarse``, ``default``, ``fine``
            Whether it belongs to that level. A type can be a class and a fine type too.
        ``n_cells``, ``stability``
            Its cells in `adata`, and how well each arm found it, from 0 to 1.
        ``separation``, ``bridge_density``, ``parting_genes``
            Whether a ``"gap"`` or a ``"gradient"`` lies between it and its sibling, and the genes
            that are most above the sibling's.

        Examples
        --------
        >>> model.get_type_tree().query("coarse")
        """
        return type_tree.table(self._fitted, self._read(adata))

    def get_type_connectivity(
        self, adata: AnnData | None = None, *, level: LevelKey = "default"
    ) -> pd.DataFrame:
        """Which types a gradient joins: the bridge density of each pair, from 0 to 1.

        Returns
        -------
        Types by types, in the order of the categories that :meth:`annotate` writes. From 0.5 up
        it is a gradient. The diagonal is 0, and so are types that do not touch.

        Examples
        --------
        >>> bridges = scipy.sparse.csr_matrix(model.get_type_connectivity(adata))
        >>> adata.uns["paga"] = {"connectivities": bridges, "groups": "cplmix"}
        >>> sc.pl.paga(adata, threshold=0.5)
        """
        return connectivity.table(self._fitted, self._read(adata), self._fitted.types.level(level))

    def get_taxonomy(self) -> np.ndarray:
        """The tree of types, as a :func:`scipy.cluster.hierarchy.linkage` over :attr:`type_names`.

        Examples
        --------
        >>> scipy.cluster.hierarchy.dendrogram(model.get_taxonomy(), labels=model.type_names)
        """
        tree = self._fitted.types.tree
        return levels.linkage(tree, tree.types)

    def get_type_report(
        self, adata: AnnData | None = None, *, level: LevelKey = "default"
    ) -> pd.DataFrame:
        """One row for each type of a `level`, to judge it by. No cell is removed.

        Returns
        -------
        ``n_cells``, ``median_depth``, ``median_genes``
            The type's size, and its cells' counts and detected genes.
        ``stability``
            How well each arm found the type from its own cells, before coupling: the
            mean Jaccard index with the arm's nearest group. NaN with one arm.
        ``agreement``
            How often two arms give the same type to copies of its cells. This is not accuracy.
        ``nearest_type``, ``parting_genes``
            The most similar other type, and the genes that are most above it.
        ``separation``, ``bridge_density``
            Whether a ``"gap"`` or a ``"gradient"`` lies between the two. In a gap, the density of
            cells falls below half of the lower peak.
        ``largest_batch_share``
            The share of its cells that its main batch gives. NaN without a `batch_key`.
        ``doublet``, ``doublet_of``
            It looks like a blend of these two larger types.
        ``one_batch``
            Nine tenths of it come from one batch.
        ``<modality>_support``, ``<modality>_confuses_with``
            With several modalities, how well each alone finds the type, from 0 for chance to 1, and
            the type that it gives to over a fifth of the cells instead.
        ``low_quality``
            It has few counts or genes, or many from mitochondria.

        Examples
        --------
        >>> model.get_type_report().query("doublet or one_batch or low_quality")
        """
        return report.type_report(self._fitted, self._read(adata), self._fitted.types.level(level))

    def get_markers(
        self,
        adata: AnnData | None = None,
        *,
        level: LevelKey = "default",
        n_genes: int | None = None,
        against: Literal["rest", "nearest"] = "rest",
        as_dict: bool = False,
        modality: str = "rna",
    ) -> pd.DataFrame | dict[str, list[str]]:
        """Effect sizes and detection rates of all genes, against the rest and the nearest type.

        There are no p-values: the types were drawn from these same data, which would inflate them.

        Parameters
        ----------
        adata
            Any cells. By default, the model's.
        level
            Of the tree.
        n_genes
            Keep each type's best few. By default a table keeps all, and a dict keeps 3.
        against
            What the genes are ranked against: by their effect size times their specificity.
        modality
            Rank the features of another modality in place of genes.
        as_dict
            Return each type's gene names, as :func:`scanpy.pl.dotplot` takes them.

        Returns
        -------
        One row for each type and gene. ``effect_size`` is Cohen's d of log(1 + counts per 10,000),
        ``specificity`` the difference in its mean over the larger mean, and ``detected`` the share
        of cells with any counts.

        Examples
        --------
        >>> sc.pl.dotplot(adata, model.get_markers(as_dict=True), groupby="cplmix")
        """
        return markers.markers(
            self._fitted,
            self._read(adata),
            self._fitted.types.level(level),
            n_genes,
            against,
            as_dict,
            modality,
        )

    def get_consensus(self, adata: AnnData | None = None) -> pd.DataFrame:
        """Where one arm calls a copy of a cell this type (rows), what another calls its own copy.

        Each row adds up to 1. The arms are trained to agree, so this is not accuracy.

        Examples
        --------
        >>> model.get_consensus().round(2)
        """
        return report.consensus(self._fitted, self._read(adata))

    def get_merge_scores(self) -> pd.DataFrame:
        """How the number of types was chosen: one row for each merge, down to one type.

        Returns
        -------
        ``score`` grows with the density and the links between the two groups, and falls with
        their effect size. ``merged`` says whether the merge was made, and ``joins`` names the types
        on either side. The index is the number of groups that it leaves. The paper's recipe merges
        nothing, so its table is empty.

        Examples
        --------
        >>> model.get_merge_scores()["score"].plot()
        """
        return report.merge_scores(self._fitted)

    def get_batch_shifts(self, adata: AnnData | None = None) -> pd.DataFrame:
        """How far the correction moves the cells of each batch, and of each other category.

        Returns
        -------
        ``shift`` is the root mean square move of a level's cells, over the spread of the cells
        within a fine type. At 0 the level was left alone, and near 1 it would have split types.
        ``n_cells`` are those measured: all, or a sample of large data.

        Examples
        --------
        >>> model.get_batch_shifts().loc["donor"]
        """
        return batches.shifts(self._fitted, self._read(adata))

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        give_mean: bool = True,
        *,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """An embedding for neighbours, UMAP and pseudotime, free of batch and covariate effects.

        It is the arms' mean code of each cell, and knows nothing of the types.

        Parameters
        ----------
        adata, indices, batch_size
            As in :meth:`get_cell_type_assignments`.
        give_mean
            Decode the mean of each arm's q(z|x). Otherwise, one draw from it.

        Returns
        -------
        Cells by features. Cells with no counts in the model's genes are 0.

        Examples
        --------
        >>> adata.obsm["X_cplmix"] = model.get_latent_representation()
        """
        return embedding.latent(self._fitted, self._read(adata, batch_size), indices, give_mean)

    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        transform_batch: Batches = None,
        gene_list: Keys = None,
        library_size: float | Literal["latent"] = 1,
        *,
        batch_size: int | None = None,
        n_samples: int = 1,
        return_mean: bool = True,
        return_numpy: bool = False,
        orthologs: Orthologs = None,
    ) -> pd.DataFrame | np.ndarray:
        """The expression that the arms decode for each cell, on a linear scale as in scVI.

        Parameters
        ----------
        adata, indices, batch_size, orthologs
            As in :meth:`get_cell_type_assignments`.
        transform_batch
            Decode all cells in this batch, or average over these. By default, each in its own.
            The effect of a new batch is estimated from all of its cells in `adata`.
        gene_list
            Any genes of the data or the reference, by name, symbol or id. By default, the model's.
            Others are fitted to the cells' codes, in the training data if the model has them and
            else in `adata`. They are on the scale of the model's genes. Those that neither has,
            and all genes of a panel, are predicted from the reference's profiles.
        library_size
            What the model's genes add up to in each cell. ``"latent"`` is the cell's own total,
            which for TPM is in units of its smallest values.
        n_samples, return_mean
            With more than one sample, decode that many draws from q(z|x) in place of its mean.
            Return their mean, or an array of samples by cells by genes.
        return_numpy
            Return an array in place of a frame.

        Returns
        -------
        Cells by genes. Cells with no counts in the model's genes are NaN.

        Examples
        --------
        >>> denoised = np.log1p(model.get_normalized_expression(library_size=1e4))
        """
        table = counts.table(
            self._fitted,
            counts.Readers(self._read(adata, batch_size, orthologs), self._read_training_data),
            indices,
            transform_batch,
            gene_list,
            library_size,
            n_samples,
            return_mean,
        )
        return np.asarray(table) if return_numpy else table

    def posterior_predictive_sample(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        transform_batch: Batches = None,
        n_samples: int = 1,
        gene_list: Keys = None,
        batch_size: int | None = None,
        *,
        seed: int = 0,
    ) -> np.ndarray:
        """Negative binomial counts around :meth:`get_normalized_expression`, at each cell's depth.

        Returns
        -------
        Cells by genes, and by samples if `n_samples` is more than 1. The genes are those of
        `gene_list`, or else all of the `adata` that you pass, as :mod:`scvi.criticism` needs them.
        With neither, in the paper's recipe and in models from before 0.3, they are those of
        :meth:`get_var_names`.
        """
        reader = self._read(adata, batch_size)
        if gene_list is None and adata is not None:
            gene_list = counts.genes_to_draw(self._fitted, reader)
        return counts.sample(
            self._fitted,
            counts.Readers(reader, self._read_training_data),
            indices,
            transform_batch,
            gene_list,
            n_samples,
            seed,
        )

    def get_elbo(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> torch.Tensor:
        """The evidence bound of the counts in the model's genes, as in scVI. Higher is better.

        Each cell's value rests on one draw of z in each arm. In the paper's recipe, and in models
        from before 0.3, it is of Gaussian features.
        """
        values = -bounds.loss_term(self._fitted, self._read(adata, batch_size), indices, "elbo")
        return bounds.mean_of(values) if return_mean else values

    def get_reconstruction_error(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> dict[str, torch.Tensor]:
        """The negative log-likelihood of :meth:`get_elbo`, as ``"reconstruction_loss"``."""
        values = bounds.loss_term(
            self._fitted, self._read(adata, batch_size), indices, "reconstruction_loss"
        )
        return {"reconstruction_loss": bounds.mean_of(values) if return_mean else values}

    def get_marginal_ll(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        n_mc_samples: int = 100,
        batch_size: int | None = None,
        return_mean: bool = True,
    ) -> torch.Tensor | float:
        """The log-likelihood of the counts, from this many importance samples over all arms.

        It lies above :meth:`get_elbo`, and rises towards the true value with `n_mc_samples`.
        Each sample decodes every cell once, so on large data choose some with `indices`.

        Examples
        --------
        >>> model.train(train_size=0.9)
        >>> model.get_marginal_ll(indices=model.validation_indices)
        """
        reader = self._read(adata, batch_size)
        values = bounds.marginal(self._fitted, reader, indices, n_mc_samples)
        return float(bounds.mean_of(values)) if return_mean else values

    def get_likelihood_parameters(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        n_samples: int = 1,
        give_mean: bool = False,
        batch_size: int | None = None,
    ) -> dict[str, np.ndarray]:
        """The ``"mean"`` of each count, and its inverse dispersion under ``"dispersions"``.

        Returns
        -------
        Cells by the model's genes, as in scVI. With several `n_samples` of q(z|x), samples come
        first, unless `give_mean` averages them.
        """
        reader = self._read(adata, batch_size)
        return counts.likelihood_parameters(self._fitted, reader, indices, n_samples, give_mean)

    def predict(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        soft: bool = False,
        batch_size: int | None = None,
    ) -> np.ndarray | pd.DataFrame:
        """:meth:`get_cell_type_assignments` as in scANVI: an array, or with `soft` a frame."""
        found = labels.assignments(
            self._fitted, self._read(adata, batch_size), indices, self._fitted.types.default, soft
        )
        return found if soft else found.to_numpy(object)

    def predict_modality(
        self, modality: str, adata: AnnData | None = None, indices: ArrayLike | None = None
    ) -> pd.DataFrame:
        """A modality as the cells' RNA predicts it, or ``"rna"`` as their other modalities do.

        Returns
        -------
        Cells by features, free of batch effects, and NaN where there is nothing to predict from.
        Proteins are centred log-ratios, RNA is log-normalised, peaks are the chance of being open
        over the root of the cell's open peaks, and continuous features keep their units.

        Examples
        --------
        >>> query.obsm["protein_predicted"] = model.predict_modality("protein", query)
        """
        return modalities.predict(self._fitted, self._read(adata), modality, indices)

    def differential_abundance(
        self,
        groupby: str,
        adata: AnnData | None = None,
        *,
        level: LevelKey = "default",
        paired_by: str | None = None,
        reference: str | None = None,
    ) -> pd.DataFrame:
        """Whether each type has more or fewer cells in some groups of samples.

        Parameters
        ----------
        groupby
            The column of `obs` with two or more groups, such as conditions.
        adata, level
            As in :meth:`get_cell_type_assignments`.
        paired_by
            A column, such as the donor, within which groups are compared. A sample that has cells
            in several groups is its own pair.
        reference
            The group that each other is compared with. By default, the first category.

        Returns
        -------
        Indexed by type, with a row for each ``group`` but the ``reference``. ``effect`` is the log2
        change in cells, relative to the median type. ``lower`` and ``upper`` bound its 95%
        interval. ``pvalue`` and ``pvalue_adj`` are NaN without replicates.

        Examples
        --------
        >>> model.differential_abundance("condition", paired_by="donor")
        """
        return changes.abundance(
            self._fitted, self._read(adata), groupby, level, paired_by, reference
        )

    def differential_state(
        self,
        groupby: str,
        adata: AnnData | None = None,
        *,
        level: LevelKey = "default",
        paired_by: str | None = None,
        reference: str | None = None,
    ) -> pd.DataFrame:
        """Whether the cells of each type are in another state in some groups of samples.

        It takes the arguments of :meth:`differential_abundance`. Pass `groupby` to
        :meth:`setup_anndata` in `state_covariate_keys`, so that a response does not split types.

        Returns
        -------
        The same columns, indexed by type and used axis. ``effect`` is in standard deviations of the
        state. ``genes_up`` and ``genes_down`` change most along the axis, towards the ``group``.

        Examples
        --------
        >>> model.differential_state("condition").sort_values("pvalue").head()
        """
        return changes.state(self._fitted, self._read(adata), groupby, level, paired_by, reference)

    def differential_expression(
        self,
        adata: AnnData | None = None,
        groupby: str | None = None,
        group1: str | Iterable[str] | None = None,
        group2: str | None = None,
        *,
        cell_type: str | None = None,
        level: LevelKey = "default",
        paired_by: str | None = None,
        fdr_target: float = 0.05,
    ) -> pd.DataFrame:
        """Which genes differ between types, or between conditions within a type.

        With a `sample_key`, each sample's counts are summed and tested by PyDESeq2. Without one
        there are fold changes, but no p-values. Types were drawn from these same counts, so
        p-values between types are too small.

        Parameters
        ----------
        adata, level, paired_by
            As in :meth:`differential_abundance`.
        groupby
            A column of `obs`. By default the groups are the model's types.
        group1, group2
            Each of `group1`, by default every group, is set against `group2`, by default the rest.
        cell_type
            Compare only the cells of this type.
        fdr_target
            For the column ``is_de_fdr_<target>``.

        Returns
        -------
        Indexed by gene, with scvi-tools' ``lfc_mean`` (log2), ``lfc_std``, ``raw_mean1`` and so on,
        and ``pvalue`` and ``pvalue_adj``.

        Examples
        --------
        >>> model.differential_expression(groupby="condition", group1="stim", cell_type="Monocyte")
        """
        cut = self._fitted.types.level(level)
        return pseudobulk.differential_expression(
            self._fitted,
            self._read(adata),
            cut,
            groupby,
            group1,
            group2,
            cell_type,
            paired_by,
            fdr_target,
        )

    def get_augmented_expression(
        self, adata: AnnData | None = None, indices: ArrayLike | None = None, *, seed: int = 0
    ) -> pd.DataFrame:
        """One copy of each cell from the augmenter, as log-normalised expression.

        The default recipe redraws a cell's code. So its copies lack the counting
        noise of single genes, and the effects of batches and covariates. A treatment in
        `state_covariate_keys` is removed too: copies of all conditions lie between them.

        Parameters
        ----------
        adata, indices
            As in :meth:`get_cell_type_assignments`.
        seed
            Another seed draws other copies.

        Examples
        --------
        >>> copies = model.get_augmented_expression(indices=range(100))
        """
        return copies.expression(self._fitted, self._read(adata), indices, seed)

    def get_augmented_latent(
        self, adata: AnnData | None = None, *, seed: int = 0
    ) -> tuple[AnnData, AnnData]:
        """Cells and one copy of each, in the features that the arms read, to check the augmenter.

        Returns
        -------
        The cells and their copies, with the model's type for each in ``obs["type"]``.

        Examples
        --------
        >>> cells, copies = model.get_augmented_latent()
        >>> kept = (cells.obs["type"].astype(str) == copies.obs["type"].astype(str)).mean()
        """
        return copies.beside_cells(self._fitted, self._read(adata), seed)

    def get_state(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        *,
        modality: str = "rna",
    ) -> np.ndarray:
        """Each cell's position on the state axes of its own type, in standard deviations.

        Axes are ordered by variance within each type, and point towards the gene that changes
        most. An axis means something else in each type, so never compare states across types.
        Each `modality` has states of its own.

        Returns
        -------
        Cells by axes. Unassigned cells are NaN.

        Examples
        --------
        >>> adata.obs["state_0"] = model.get_state()[:, 0]
        """
        if modality != "rna":
            return modalities.state(self._fitted, self._read(adata), modality, indices)
        return states.state(self._fitted, self._read(adata), indices)

    def get_state_axes(self, adata: AnnData | None = None) -> pd.DataFrame:
        """One row for each type and axis.

        Returns
        -------
        ``variance_explained`` is the axis's share of the variance within the type.
        ``depth_correlation`` is its correlation with log counts: near ±1 the axis is technical.
        ``signal`` is how closely the genes follow it, where 1 is the most that noise could give.
        ``used`` is false where the axis is not clearly more than noise.

        Examples
        --------
        >>> model.get_state_axes().loc["0"]
        """
        return axes.table(self._fitted, self._read(adata))

    def get_state_genes(
        self, cell_type: str, axis: int = 0, *, adata: AnnData | None = None, modality: str = "rna"
    ) -> pd.DataFrame:
        """All genes, ranked by how closely their observed expression follows a state axis.

        Returns
        -------
        ``correlation`` with the other genes' part of the axis in held-out cells, and ``slope``: the
        change in log(1 + counts per 10,000) for one standard deviation of the state.

        Examples
        --------
        >>> model.get_state_genes("CD14 monocyte", axis=0).head(10)
        """
        if modality != "rna":
            return modalities.state_features(
                self._fitted, self._read(adata), modality, cell_type, axis
            )
        return axes.genes(self._fitted, self._read(adata), cell_type, axis)

    def get_state_traversal(self, cell_type: str, axis: int = 0) -> pd.DataFrame:
        """Log-normalised expression of the model's genes, decoded along one state axis.

        Returns
        -------
        Positions from −2 to 2 standard deviations, by genes.

        Examples
        --------
        >>> model.get_state_traversal("0", axis=0)[["CD3D", "NKG7"]].plot()
        """
        return axes.traversal(self._fitted, cell_type, axis)

    def get_state_expression(
        self, cell_type: str, axis: int = 0, *, adata: AnnData | None = None, genes: Keys = None
    ) -> pd.DataFrame:
        """Observed expression of a type's cells, in the units of :meth:`get_state_traversal`.

        Returns
        -------
        Cells, indexed by their position on the axis, by any `genes`: by default the model's.

        Examples
        --------
        >>> observed = model.get_state_expression("0", axis=0)
        """
        return axes.expression(self._fitted, self._read(adata), cell_type, axis, genes)

    def get_pair_distances(self, pairs: ArrayLike, adata: AnnData | None = None) -> np.ndarray:
        """The expected squared distance between the states of each pair of cells.

        Parameters
        ----------
        pairs
            Positions of cells, ``(n_pairs, 2)``.
        adata
            Any cells. By default, the model's.

        Returns
        -------
        One value for each pair: infinite if the cells' types differ.

        Examples
        --------
        >>> model.get_pair_distances([[0, 1], [0, 2]])
        """
        return matching.pair_distances(self._fitted, self._read(adata), pairs)

    def get_best_matches(
        self, adata: AnnData | None = None, indices: ArrayLike | None = None, *, n_matches: int = 10
    ) -> pd.DataFrame:
        """For each cell, the other cells of its type at the least expected distance.

        Parameters
        ----------
        adata, indices
            The cells to search among, and those to find matches for.
        n_matches
            The most matches for each cell.

        Returns
        -------
        Rows of ``cell``, ``match``, ``rank`` (from 1) and ``distance``.

        Examples
        --------
        >>> model.get_best_matches(n_matches=1)
        """
        return matching.best_matches(self._fitted, self._read(adata), indices, n_matches)

    @property
    def history(self) -> dict[str, pd.DataFrame]:
        """One table for each loss term, the arms' agreement and the number of types, by step."""
        return self._fitted.progress.tables()

    def save(
        self,
        dir_path: str | PathLike[str],
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        save_kwargs: dict[str, Any] | None = None,
        **anndata_write_kwargs: Any,
    ) -> None:
        """Write ``model.pt`` to a folder. If that fails, an earlier model there stays whole.

        Parameters
        ----------
        dir_path
            The folder.
        prefix
            Put before the file names.
        overwrite
            Allow a folder that is not empty.
        save_anndata
            Also write the model's data, as ``adata.h5ad`` or ``mdata.h5mu``.
        save_kwargs
            Passed to :func:`torch.save`.
        anndata_write_kwargs
            Passed to :meth:`anndata.AnnData.write_h5ad`, or to a MuData's `write_h5mu`.

        Examples
        --------
        >>> model.save("pbmc_model", overwrite=True)
        """
        data = self._data(None).source.data if save_anndata else None
        Folder(dir_path, prefix).save(
            self._fitted, overwrite, data, anndata_write_kwargs, save_kwargs or {}
        )

    @classmethod
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: AnnData | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
    ) -> Self:
        """Open a saved model. No code in the file is run.

        Parameters
        ----------
        dir_path
            The folder given to :meth:`save`.
        adata
            Any cells with the model's genes, in any order. By default, the data saved with the
            model. Without either, pass `adata` to each method.
        accelerator, device
            Where to put the model, as in scvi-tools.
        prefix
            The one given to :meth:`save`.

        Examples
        --------
        >>> model = CplMixVI.load("pbmc_model", adata)
        """
        folder = Folder(dir_path, prefix)
        fitted, adata = folder.model_and_data() if adata is None else (folder.model(), adata)
        model = cls._of(fitted)
        model.to_device(_scvi.device(accelerator, device))
        if adata is not None and adata is not False:
            model.adata = adata
        return model

    @property
    def adata(self) -> AnnData | None:
        """The data that methods read when they are given none."""
        return None if self._dataset is None else self._dataset.source.data

    @adata.setter
    def adata(self, adata: AnnData) -> None:
        self._dataset = self._fitted.dataset(adata)

    def get_var_names(self, legacy_mudata_format: bool = False) -> list[str]:
        """The genes that the model reads."""
        return list(self._fitted.schema.genes)

    def view_anndata_setup(self, *args: Any, **kwargs: Any) -> None:
        """Print the arguments of :meth:`setup_anndata`."""
        pprint(self.registry_["setup_args"], sort_dicts=False)

    def to_device(self, device: str | int | torch.device) -> None:
        """Move the arms and the augmenter. Counts are then worked on there too."""
        self._fitted.network.to(torch.device(device))

    @classmethod
    def setup_annbatch(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: :meth:`setup_anndata` reads files that do not fit in memory."""
        raise InputError(
            "CplMixVI needs no datamodule. Open the file with `anndata.read_h5ad(backed='r')` or "
            "`anndata.experimental.read_lazy`, and pass it to `setup_anndata`."
        )

    @classmethod
    def load_query_data(
        cls, adata: AnnData, reference_model: "CplMixVI | str | PathLike[str]"
    ) -> Self:
        """A model of new cells that starts from a reference, which is left as it is.

        Its :meth:`train` learns the new batches and adds the types that the reference lacks. The
        reference's types keep their names, colours and cells.

        Parameters
        ----------
        adata
            The new cells. They need no :meth:`setup_anndata`.
        reference_model
            A trained model, or the folder of one.

        Examples
        --------
        >>> updated = CplMixVI.load_query_data(query, "reference")
        >>> updated.train()
        """
        if isinstance(reference_model, CplMixVI):
            fitted = adaptation.enrolled(
                reference_model._fitted, reference_model._read_training_data()
            )
        else:
            fitted = Folder(reference_model).model()
        dataset = fitted.dataset(adata)
        return cls._of(adaptation.offshoot(fitted, dataset), dataset)

    @staticmethod
    def load_registry(dir_path: str | PathLike[str], prefix: str | None = None) -> dict[str, Any]:
        """The setup of a saved model, in scvi-tools' terms."""
        return _scvi.registry(Folder(dir_path, prefix).model().schema)

    @staticmethod
    def view_setup_args(dir_path: str | PathLike[str], prefix: str | None = None) -> None:
        """Print the arguments with which a saved model was set up."""
        pprint(CplMixVI.load_registry(dir_path, prefix)["setup_args"], sort_dicts=False)

    view_registry = view_setup_method_args = view_anndata_setup
    adata_manager = property(_scvi.no_manager("adata_manager"))
    convert_legacy_save = staticmethod(_scvi.no_manager("convert_legacy_save"))
    data_registry = _scvi.no_manager("data_registry")
    deregister_manager = _scvi.no_manager("deregister_manager")
    get_anndata_manager = _scvi.no_manager("get_anndata_manager")
    get_from_registry = _scvi.no_manager("get_from_registry")
    register_manager = staticmethod(_scvi.no_manager("register_manager"))
    transfer_fields = _scvi.no_manager("transfer_fields")
    update_setup_method_args = _scvi.no_manager("update_setup_method_args")

    @classmethod
    def _of(cls, fitted: Fitted, dataset: Dataset | None = None) -> Self:
        model = cls.__new__(cls)
        model._start(fitted, dataset)
        return model

    def _start(self, fitted: Fitted, dataset: Dataset | None) -> None:
        super().__init__(registry=_scvi.registry(fitted.schema))
        self._dataset = dataset
        self._adopt(fitted)

    def _adopt(self, fitted: Fitted) -> None:
        if self._dataset is not None:
            self._dataset = self._dataset.under(fitted.schema.covariates)
        self._fitted = fitted
        self.__dict__.update(_scvi.attributes(fitted))

    def _edit(self, tree: Tree) -> None:
        self._adopt(self._fitted.with_tree(tree))

    def _read(
        self, adata: AnnData | None, batch_size: int | None = None, orthologs: Orthologs = None
    ) -> CellReader:
        is_foreign = orthologs is not None and adata is not None
        dataset = self._fitted.schema.read(adata) if is_foreign else self._data(adata)
        return reading.reader(self._fitted, dataset, batch_size, orthologs)

    def _read_training_data(self) -> CellReader | None:
        if self._dataset is None or not self._fitted.started_on(self._dataset):
            return None
        return self._read(None)

    def _data(self, adata: AnnData | None) -> Dataset:
        if adata is not None and adata is not self.adata:
            return self._fitted.dataset(adata)
        if self._dataset is None:
            raise InputError(
                "This model was loaded without data. Give it some with `model.adata = adata`, "
                "or with `CplMixVI.load(path, adata)`."
            )
        self._dataset.require_unchanged()
        return self._dataset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dataset": pickling.packed(self._dataset)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _dataset=pickling.unpacked(state["_dataset"]))
