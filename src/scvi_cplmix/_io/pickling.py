"""Lets a model whose cells lie in an open file be copied and pickled."""

import pickle
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py
from anndata import AnnData
from mudata._core.file_backing import AnnDataFileManager, MuDataFileManager

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.matrix import is_in_memory, locations
from scvi_cplmix._messages import warn


def packed(dataset: Dataset | None) -> Dataset | bytes | None:
    """The dataset in a form that can be pickled. Open files become their paths."""
    if dataset is None:
        return None
    if _is_plain(dataset.source.data):
        return dataset
    _FilesByPath(buffer := BytesIO()).dump(dataset)
    return buffer.getvalue()


def _is_plain(data: object) -> bool:
    """Whether it is an AnnData that refers to no file."""
    if not isinstance(data, AnnData) or data.isbacked or isinstance(data.file, AnnDataFileManager):
        return False
    return all(is_in_memory(location.matrix(data)) for location in locations(data))


def unpacked(dataset: Dataset | bytes | None) -> Dataset | None:
    """The reverse. A file that is gone costs the model its data, and nothing else."""
    if not isinstance(dataset, bytes):
        return dataset
    try:
        return pickle.loads(dataset)
    except (OSError, KeyError) as error:
        warn(f"The model's cells cannot be opened, so set `model.adata` again: {error}")
        return None


class _FilesByPath(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, MuDataFileManager):
            # Its own way fails on a dead weak reference, in any MuData that came from a file.
            state = {key: part for key, part in vars(value).items() if key != "_adata_ref"}
            state["_children"] = {child for child in value._children if child._adata is not None}
            return MuDataFileManager, (), state, None, None, _update
        if not isinstance(value, h5py.HLObject):
            return NotImplemented
        if not value:  # closed
            return type(None), ()
        inner = None if isinstance(value, h5py.File) else value.name
        return _opened, (Path(value.file.filename).absolute(), inner)


def _update(manager: MuDataFileManager, state: dict[str, Any]) -> None:
    vars(manager).update(state)


def _opened(path: Path, inner: str | None) -> h5py.HLObject:
    file = h5py.File(path, "r")
    return file if inner is None else file[inner]
