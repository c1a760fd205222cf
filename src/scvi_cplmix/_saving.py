"""The model file: scvi-tools' layout, holding only tensors and plain values."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import torch
from anndata import AnnData

from scvi_cplmix import _migrations, _scvi
from scvi_cplmix._config import Recipe, Settings
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.dataset import Schema
from scvi_cplmix._fitted.catalogue import Catalogue
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._messages import InputError

FORMAT_VERSION = 2


def save(
    fitted: Fitted,
    folder: Path,
    prefix: str,
    overwrite: bool,
    adata: AnnData | None,
    write_kwargs: dict[str, Any],
) -> None:
    """Write beside the old files, and then swap the new ones in."""
    if folder.exists() and not overwrite:
        raise InputError(f"{folder} already exists. Pass `overwrite=True`, or another folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder if folder.exists() else folder.parent) as staging:
        if adata is not None:
            # Writing a backed AnnData would tie it to the staged file.
            in_memory = adata.to_memory() if adata.isbacked else adata
            in_memory.write_h5ad(Path(staging, f"{prefix}adata.h5ad"), **write_kwargs)
        torch.save(_content(fitted), Path(staging, f"{prefix}model.pt"))
        folder.mkdir(exist_ok=True)
        for staged in sorted(Path(staging).iterdir()):
            staged.replace(folder / staged.name)


def _content(fitted: Fitted) -> dict[str, Any]:
    return {
        "model_state_dict": fitted.network.state_dict(),
        "var_names": list(fitted.schema.genes),
        "attr_dict": {
            "format_version_": FORMAT_VERSION,
            "registry_": _scvi.registry(fitted.schema),
            "is_trained_": fitted.catalogue is not None,
            "schema_": asdict(fitted.schema),
            "settings_": asdict(fitted.settings),
            "progress_": asdict(fitted.progress),
            "catalogue_": fitted.catalogue and asdict(fitted.catalogue),
        },
    }


def load(folder: Path, prefix: str) -> Fitted:
    """The model in a folder, from this release or an earlier one."""
    path = folder / f"{prefix}model.pt"
    if not path.is_file():
        raise InputError(f"There is no saved model at {path}.")
    content = torch.load(path, map_location="cpu", weights_only=False)
    version = content["attr_dict"].get("format_version_")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "It is from a later scvi-cplmix, which you need to install, or from another model."
        )
    weights, saved = content["model_state_dict"], content["attr_dict"]
    for migrate in _migrations.STEPS[version - 1 :]:
        migrate(weights, saved)
    schema = Schema(
        **saved["schema_"] | {"covariates": Covariates(**saved["schema_"]["covariates"])}
    )
    settings = Settings(**saved["settings_"] | {"recipe": Recipe(**saved["settings_"]["recipe"])})
    network = Network(schema, settings)
    network.load_state_dict(weights)
    catalogue = saved["catalogue_"] and Catalogue(**saved["catalogue_"])
    return Fitted(schema, settings, network, Progress(**saved["progress_"]), catalogue)


def load_data(folder: Path, prefix: str) -> AnnData | None:
    """The data that were saved with the model, if any."""
    path = folder / f"{prefix}adata.h5ad"
    return anndata.read_h5ad(path) if path.exists() else None
