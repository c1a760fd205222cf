"""Lays a MuData out as one AnnData, with the RNA in `X` and each other modality in `obsm`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from scvi_cplmix._data.genes import OTHER_KINDS
from scvi_cplmix._data.matrix import locate, read_chunks
from scvi_cplmix._messages import InputError, examples

RNA_NAMES = r"rna|gex|gene.?expression"


def kinds_of(
    mdata: MuData, rna_key: str | None, given: Mapping[str, str] | None
) -> tuple[str, Mapping[str, str]]:
    """The RNA's key, and the kind of each other modality. By default their names tell."""
    if not isinstance(mdata, MuData):
        raise InputError(f"`mdata` must be a MuData, not {type(mdata).__name__}.")
    rna_key = rna_key or next(
        (key for key in mdata.mod if re.fullmatch(RNA_NAMES, key, re.IGNORECASE)), "rna"
    )
    if absent := [key for key in (rna_key, *(given or ())) if key not in mdata.mod]:
        raise InputError(
            f"The MuData has no modality {absent[0]!r}; it has {examples(mdata.mod, 8)}."
        )
    if given is not None:
        return rna_key, given
    kinds = {
        key: next(
            (
                kind
                for kind in ("protein", "peaks")
                if re.search(OTHER_KINDS[kind], key, re.IGNORECASE)
            ),
            "",
        )
        for key in mdata.mod
        if key != rna_key
    }
    if unclear := [key for key, kind in kinds.items() if not kind]:
        raise InputError(
            f"The name {unclear[0]!r} does not tell what that modality is. List the ones to use, "
            f"as in `modality_keys={{{unclear[0]!r}: 'continuous'}}`."
        )
    return rna_key, kinds


def as_anndata(
    mdata: MuData, rna_key: str, layer: str | None, keys: Iterable[str], peaks: Iterable[str]
) -> AnnData:
    """All cells of the MuData, in its order. Each modality's cells are found by name."""
    cells, rna = pd.Index(mdata.obs_names), mdata.mod.get(rna_key)
    obs = mdata.obs.copy()
    for part in mdata.mod.values():
        if (part.obs_names.has_duplicates or cells.has_duplicates) and not part.obs_names.equals(
            cells
        ):
            raise InputError(
                "Cell names are repeated, so the modalities cannot be aligned. Make them unique."
            )
        own = part.obs[part.obs.columns.difference(obs.columns)]
        obs[own.columns] = own if part.obs_names.equals(cells) else own.reindex(cells)
    adata = AnnData(obs=obs)
    if rna is not None:
        matrix = _rows(rna, layer, cells)
        adata = AnnData(
            matrix if layer is None else None,
            obs,
            rna.var.copy(),
            layers={} if layer is None else {layer: matrix},
        )
    adata.obsp.update(mdata.obsp)
    for key in set(keys) & set(mdata.mod):
        part = mdata.mod[key]
        values = _rows(part, layer, cells)
        if key in peaks:
            # A frame would make peaks dense, so their names travel beside them.
            adata.obsm[key], adata.uns[f"{key}_names"] = _in_memory(values), list(part.var_names)
        else:
            dense = np.where(
                cells.isin(part.obs_names)[:, None], _in_memory(values).toarray(), np.nan
            )
            adata.obsm[key] = pd.DataFrame(dense, adata.obs_names, part.var_names)
    return adata


def _rows(part: AnnData, layer: str | None, cells: pd.Index) -> Any:
    """A modality's matrix, with an empty row for each cell that it lacks."""
    matrix = locate(part, layer if layer in part.layers else None, use_raw=False).matrix(part)
    if part.obs_names.equals(cells):
        return matrix
    stored = _in_memory(matrix)
    return sparse.vstack(
        [stored, sparse.csr_array((1, part.n_vars), dtype=np.float32)], format="csr"
    )[part.obs_names.get_indexer(cells)]


def _in_memory(matrix: Any) -> sparse.csr_array:
    return sparse.vstack(
        [chunk for _, chunk in read_chunks(matrix, np.arange(matrix.shape[1]))], format="csr"
    )
