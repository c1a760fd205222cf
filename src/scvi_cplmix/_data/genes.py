"""What each column of a matrix is: its name, its id and symbol, and whether it is a gene at all."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from scvi_cplmix._data.kinds import kinds_by_name, kinds_by_title
from scvi_cplmix._messages import InputError, examples

MIN_SHARED = 0.5
ENSEMBL = re.compile(r"(ENS[A-Z]*\d{6,})(?:\.\d+)?$")
NO_NAME = ["", "nan", "NaN", "NA", "None", "<NA>"]
ID_COLUMNS = r"(gene|feature|ensembl|ensembl_gene)_?ids?|ensembl|ensg|accession|id"
SYMBOL_COLUMNS = r"(feature|gene|hgnc|mgi|gene_short)_?(name|symbol)s?|symbols?|gene"
KIND_COLUMNS = r"(feature_?(types?|class)|modality|assay|type)(-.*)?"


class Genes(NamedTuple):
    """Genes, each under all the names that are known for it."""

    names: pd.Index
    """As the AnnData calls them, so that scanpy finds them."""
    ids: pd.Index
    """Without a version, and empty where unknown."""
    symbols: pd.Index
    """The name stands in where no symbol is known."""

    @classmethod
    def named(cls, names: Any, ids: Any = None, symbols: Any = None) -> "Genes":
        """Complete what is known. A gene with no name takes its symbol, its id or its place."""
        names = _text(names)
        blank = pd.Index(np.full(len(names), "", object), dtype=object)
        ids, symbols = (blank if x is None else _text(x) for x in (ids, symbols))
        if (names == "").any():
            places = [f"unnamed {k} of {len(names)}" for k in range(len(names))]
            names = _first_known(names, symbols, ids, pd.Index(places))
        ids = _first_known(_ensembl(ids), _ensembl(names), ids)
        return cls(names, ids, _first_known(symbols, names))

    def take(self, columns: np.ndarray) -> "Genes":
        """Some of the genes."""
        return Genes(*(names[columns] for names in self))

    def same_as(self, other: "Genes") -> bool:
        """Whether the names are the same, in the same order."""
        return self.names.equals(other.names)

    @property
    def mitochondrial(self) -> np.ndarray:
        """A mask of the mitochondrial genes."""
        return np.asarray(self.symbols.str.match(r"(\w+[-_.]+)?mt[-:._]", case=False))

    def look_up(self, typed: Any) -> np.ndarray:
        """The column of each gene that the user typed, by any of its names, or -1."""
        wanted, columns = _text(typed), np.full(len(typed), -1)
        for sought, present in (
            (wanted, self.names),
            (wanted, self.symbols),
            (_first_known(_ensembl(wanted), wanted), self.ids),
        ):
            first = np.flatnonzero(~present.duplicated() & (present != ""))
            columns = np.where(
                columns < 0, np.append(first, -1)[present[first].get_indexer(sought)], columns
            )
        for present in (self.names, self.symbols):
            lost = np.flatnonzero(columns < 0)
            columns[lost] = find_respelled(wanted[lost], present, columns[lost])
        return columns

    def find(self, wanted: "Genes") -> np.ndarray:
        """The column of each wanted gene, or -1. Ids decide first, then names, then symbols."""
        if all(map(pd.Index.equals, self, wanted)):
            return np.arange(len(self.names))
        by_name = [(wanted.names, self.names)]
        by_symbol = [(make_index_unique(wanted.symbols), make_index_unique(self.symbols))]
        # Numbers are places, which say nothing about another file.
        keys = by_symbol + by_name if _is_numbered(self.names) else by_name + by_symbol
        if _is_numbered(self.names) and not any(map(_is_numbered, (self.symbols, wanted.symbols))):
            keys = by_symbol
        columns = np.full(len(wanted.names), -1)
        for sought, present in [(wanted.ids, self.ids), *keys]:
            columns = _find_more(sought, present, columns)
        for sought, present in keys:
            columns = find_respelled(sought, present, columns)
        return columns


def find_respelled(sought: pd.Index, present: pd.Index, columns: np.ndarray) -> np.ndarray:
    """`columns`, with each -1 filled in where one free name is the same but for R's spelling.

    R makes "HLA.DRA" of "HLA-DRA" and "X7SK" of "7SK", and Seurat turns "_" and "|" into "-".
    """
    if (columns >= 0).all():
        return columns
    sought, present = (
        names.str.replace(r"[\W_]", ".", regex=True).str.replace(r"^X(?=[\d.])", "", regex=True)
        for names in (sought, present)
    )
    is_taken = np.isin(np.arange(len(present)), columns)
    return _find_more(sought.where(columns < 0, ""), present.where(~is_taken, ""), columns)


def _find_more(sought: pd.Index, present: pd.Index, columns: np.ndarray) -> np.ndarray:
    """`columns`, with each -1 filled in where a name is unique on both sides, and still free."""
    free = np.flatnonzero((present != "") & ~present.duplicated(keep=False))
    free = np.setdiff1d(free, columns)
    found = np.append(free, -1)[present[free].get_indexer(sought)]
    return np.where((columns < 0) & ~sought.duplicated(keep=False), found, columns)


def describe(
    adata: AnnData, use_raw: bool, names_tell_kinds: bool = False
) -> tuple[Genes, np.ndarray]:
    """The columns of `X` or of `raw`, and the kind of each: "gene", or a key of `kinds.TITLES`."""
    genes, kinds = _marked_in_var(adata, use_raw)
    if names_tell_kinds:
        kinds = np.where(kinds == "gene", kinds_by_name(genes.names), kinds)
        rest = (kinds == "gene") & (genes.symbols != genes.names)
        kinds[rest] = kinds_by_name(genes.symbols[rest])
    return genes, kinds


def _marked_in_var(adata: AnnData, use_raw: bool) -> tuple[Genes, np.ndarray]:
    genes, kinds = _read(adata.var, adata.var_names)
    if not use_raw:
        return genes, kinds
    raw, raw_kinds = _read(adata.raw.var, adata.raw.var_names)
    if _is_numbered(raw.names) and "_index" in adata.raw.var:
        raw = Genes.named(adata.raw.var["_index"], raw.ids, _column(adata.raw.var, SYMBOL_COLUMNS))
    columns = raw.find(genes)
    in_place = (columns == np.arange(len(columns))) | (columns < 0)
    if len(columns) == len(raw.names) and in_place.all():  # at most renamed since `raw` was set
        symbols = genes.symbols.where(_ensembl(genes.symbols) == "", raw.symbols)
        raw, columns = (
            Genes(genes.names, _first_known(genes.ids, raw.ids), symbols),
            np.arange(len(columns)),
        )
    marked = (columns >= 0) & (kinds != "gene")
    raw_kinds[columns[marked]] = kinds[marked]
    return raw, raw_kinds


def match(wanted: Genes, present: Genes) -> np.ndarray:
    """The column of each of a model's genes in other data, or -1."""
    columns = present.find(wanted)
    repeated = present.names[present.names.duplicated()]
    refuse_repeated(repeated[repeated.isin(wanted.names[present.ids[columns] == ""])])
    return columns


def require_shared(wanted: Genes, present: Genes, at_least: float) -> None:
    """Refuse data with too few of some genes, or whose names mostly differ in letter case."""
    n_shared = (present.find(wanted) >= 0).sum()
    n_alike = wanted.symbols.str.lower().isin(present.symbols.str.lower()).sum()
    sides = f"the model has {examples(wanted.names[:2])} and the data {examples(present.names[:2])}"
    if n_alike >= max(2 * n_shared, at_least):
        cause = (
            f"The names differ in letter case: {sides}. For another species, pass `orthologs` to "
            "`annotate`. Otherwise rename adata.var_names to match."
        )
    elif n_shared >= at_least:
        return
    elif len({(genes.ids != "").mean() > 0.5 for genes in (wanted, present)}) > 1:
        cause = (
            f"One side has only Ensembl ids and the other only symbols: {sides}. "
            "Add the model's names to adata.var, as 'gene_ids' or 'gene_symbols'."
        )
    else:
        cause = (
            f"At least {at_least:,.0f} are needed; {sides}. Pass data with all its genes, or for "
            "another species pass `orthologs` to `annotate`."
        )
    raise InputError(
        f"The data hold {n_shared:,} of the model's {len(wanted.names):,} genes. {cause}"
    )


def refuse_repeated(repeated: pd.Index) -> None:
    """Raise an error if there are any."""
    if len(repeated):
        raise InputError(
            f"Gene names are repeated: {examples(repeated.unique())}. "
            "Call `adata.var_names_make_unique()`, or sum the repeated genes."
        )


def _read(var: Any, names: Any) -> tuple[Genes, np.ndarray]:
    kinds = np.full(len(names), "gene", object)
    for key in _keys(var, KIND_COLUMNS):
        marked = kinds_by_title(_text(var[key]))
        kinds = np.where(marked == "gene", kinds, marked)
    return Genes.named(names, _column(var, ID_COLUMNS), _column(var, SYMBOL_COLUMNS)), kinds


def _keys(var: Any, pattern: str) -> list[str]:
    return [
        key for key in var.columns if re.fullmatch(pattern, re.sub("[ .]", "_", str(key).lower()))
    ]


def _column(var: Any, pattern: str) -> pd.Index | None:
    """The first column with such a title, unless it only counts the rows."""
    columns = (_text(var[key]) for key in _keys(var, pattern))
    return next((column for column in columns if not _is_numbered(column)), None)


def _text(values: Any) -> pd.Index:
    text = [x.decode() if isinstance(x, bytes) else str(x) for x in np.asarray(values, object)]
    names = pd.Index(text, dtype=object)
    return names.where(~names.isin(NO_NAME), "")


def _ensembl(names: pd.Index) -> pd.Index:
    return pd.Index(
        [found[1] if found else "" for found in map(ENSEMBL.match, names.tolist())], dtype=object
    )


def _first_known(names: pd.Index, *others: pd.Index) -> pd.Index:
    for other in others:
        names = names.where(names != "", other)
    return names


def _is_numbered(names: pd.Index) -> bool:
    """Whether the names are row numbers, perhaps of a larger table. Entrez ids are far larger."""
    return all(name.isdigit() and len(name) < 6 for name in names)
