"""Writes the user's cells beside a model, whether they are in memory, backed or lazy."""

from pathlib import Path
from typing import Any

import anndata
import mudata
import numpy as np
from anndata import AnnData
from mudata import MuData

ANNDATA_FILE, MUDATA_FILE = FILE_NAMES = "adata.h5ad", "mdata.h5mu"
"""As scvi-tools and its hub name them."""
ANNOTATIONS = "obs", "var", "obsm", "varm", "obsp", "varp", "uns"


def file_name(data: AnnData | MuData) -> str:
    """One of `FILE_NAMES`."""
    return MUDATA_FILE if isinstance(data, MuData) else ANNDATA_FILE


def read(path: Path) -> AnnData | MuData:
    """The cells in a file, in memory."""
    return mudata.read_h5mu(path) if path.suffix == ".h5mu" else anndata.read_h5ad(path)


def write(data: AnnData | MuData, path: Path, options: dict[str, Any]) -> None:
    """Write a stand-in, since writing changes an object, and ties a backed one to the file."""
    with anndata.settings.override(allow_write_nullable_strings=True):
        if isinstance(data, MuData):
            _mudata_stand_in(data).write_h5mu(path, **options)
        else:
            _stand_in(data).write_h5ad(path, **options)


def _stand_in(adata: AnnData) -> AnnData:
    """It shares the matrices, so lazy ones go to the file a chunk at a time."""
    if adata.isbacked:
        return adata.to_memory()
    annotations = {name: getattr(adata, name) for name in ANNOTATIONS}
    light = AnnData(**annotations).to_memory(copy=True)
    raw = adata.raw and {"X": adata.raw.X, "var": _frame(adata.raw.var), "varm": adata.raw.varm}
    return AnnData(
        adata.X,
        layers={key: layer for key, layer in adata.layers.items() if key is not None},
        raw=raw,
        **{name: getattr(light, name) for name in ANNOTATIONS},
    )


def _frame(table: Any) -> Any:
    return table.to_memory() if hasattr(table, "to_memory") else table.copy()


def _mudata_stand_in(mdata: MuData) -> MuData:
    parts = {key: _stand_in(part) for key, part in mdata.mod.items()}
    names = (*ANNOTATIONS, "obsmap", "varmap")
    annotations = {name: getattr(mdata, name).copy() for name in names}
    if not all(_is_current(mdata, key) for key in parts):
        # Writing updates the MuData, which some versions of mudata cannot do beside an `obsm`.
        updated = MuData(parts, axis=mdata.axis)
        cells = AnnData(obs=mdata.obs, obsm=dict(mdata.obsm), obsp=dict(mdata.obsp))
        cells = cells[updated.obs_names].copy()
        annotations |= {"obs": cells.obs, "obsm": dict(cells.obsm), "obsp": dict(cells.obsp)}
        annotations["obsmap"] = updated.obsmap
    return MuData(parts, axis=mdata.axis, **annotations)


def _is_current(mdata: MuData, key: str) -> bool:
    """Whether the MuData knows the present order of a modality's cells."""
    rows = np.ravel(mdata.obsmap.get(key, [])).astype(int) - 1
    own = mdata.mod[key].obs_names
    if (rows >= 0).sum() != len(own):
        return False
    return own[rows[rows >= 0]].equals(mdata.obs_names[rows >= 0])
