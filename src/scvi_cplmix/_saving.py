"""The model file: scvi-tools' layout, holding only tensors and plain values."""

from contextlib import suppress
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from anndata import AnnData

from scvi_cplmix import _migrations, _scvi
from scvi_cplmix._config import Recipe, Settings
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._fitted.catalogue import Catalogue
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._messages import InputError, logger

FORMAT_VERSION = 2
# A name or a number that the user gave as a NumPy scalar is stored as one.
NUMPY_SCALARS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(code)) for code in "?ilfdU"),
]


def save(
    fitted: Fitted,
    folder: Path,
    prefix: str,
    overwrite: bool,
    adata: AnnData | None,
    write_kwargs: dict[str, Any],
    save_kwargs: dict[str, Any],
) -> None:
    """Write beside the old files, and then swap the new ones in."""
    if folder.exists() and not overwrite:
        raise InputError(f"{folder} already exists. Pass `overwrite=True`, or another folder.")
    earlier, data_path = _occupant(folder, prefix), folder / f"{prefix}adata.h5ad"
    had_data = earlier.get("has_data_", False) and data_path.exists()
    is_same_model = earlier.get("progress_", {}).get("model_id") == fitted.progress.model_id
    # Through memory, since torch does not say why a write failed.
    torch.save(
        _content(fitted, adata is not None or (had_data and is_same_model)),
        buffer := BytesIO(),
        **save_kwargs,
    )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder if folder.exists() else folder.parent) as staging:
            if adata is not None:
                # Writing a backed AnnData would tie it to the staged file.
                in_memory = adata.to_memory() if adata.isbacked else adata
                in_memory.write_h5ad(Path(staging, data_path.name), **write_kwargs)
            Path(staging, f"{prefix}model.pt").write_bytes(buffer.getbuffer())
            folder.mkdir(exist_ok=True)
            for staged in sorted(Path(staging).iterdir()):
                staged.replace(folder / staged.name)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Nothing was saved to {folder}, and what was there is whole: {error}"
        ) from error
    if had_data and adata is None and not is_same_model:
        # It may be the only copy of those cells, so it is not deleted.
        aside = data_path.replace(
            folder / f"{prefix}replaced_{earlier['progress_']['model_id'][:8]}.h5ad"
        )
        logger.info(f"The data of the model that was replaced are now in {aside}.")


def require_free(folder: Path, fitted: Fitted) -> None:
    """Refuse a folder for checkpoints if they would overwrite another model."""
    if (folder / "model.pt").exists() and _occupant(folder, "").get("progress_", {}).get(
        "model_id"
    ) != fitted.progress.model_id:
        raise InputError(
            f"{folder} holds another model, which checkpoints would overwrite. Choose another "
            "`checkpoint_dir`. To resume that model, `CplMixVI.load` it and train it."
        )


def _occupant(folder: Path, prefix: str) -> dict[str, Any]:
    """The attributes of the model in a folder. They are empty if there is none of ours."""
    with suppress(InputError):
        return _read(folder / f"{prefix}model.pt")[1]
    return {}


def _content(fitted: Fitted, has_data: bool) -> dict[str, Any]:
    return {
        "model_state_dict": fitted.network.state_dict(),
        "var_names": list(fitted.schema.genes),
        "attr_dict": {
            "format_version_": FORMAT_VERSION,
            "registry_": _scvi.registry(fitted.schema),
            "is_trained_": fitted.catalogue is not None,
            "init_params_": _scvi.init_params(fitted.settings),
            "has_data_": has_data,
            "schema_": asdict(fitted.schema),
            "settings_": asdict(fitted.settings),
            "progress_": asdict(fitted.progress),
            "catalogue_": fitted.catalogue and asdict(fitted.catalogue),
        },
    }


def _read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The weights and attributes in a file, in today's format."""
    if not path.is_file():
        raise InputError(f"There is no saved model at {path}.")
    data = BytesIO(path.read_bytes())
    try:
        with torch.serialization.safe_globals(NUMPY_SCALARS):
            content = torch.load(data, map_location="cpu", weights_only=True)
        weights, saved = content["model_state_dict"], content["attr_dict"]
    except UnpicklingError:
        raise InputError(
            f"{path} is no CplMixVI model, or it is damaged: it holds more than tensors and plain "
            "values. None of it was run."
        ) from None
    except (RuntimeError, EOFError, ValueError, OSError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is truncated or damaged, or is no model. Copy or save it again."
        ) from error
    version = saved.get("format_version_")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "It is from a later scvi-cplmix, which you need to install, or from another model."
        )
    for migrate in _migrations.STEPS[version - 1 :]:
        migrate(weights, saved)
    return weights, saved


def load(folder: Path, prefix: str) -> tuple[Fitted, Path | None]:
    """The model in a folder, and the data that were saved with it, if any."""
    weights, saved = _read(folder / f"{prefix}model.pt")
    schema = Schema(
        **saved["schema_"] | {"covariates": Covariates(**saved["schema_"]["covariates"])}
    )
    settings = Settings(**saved["settings_"] | {"recipe": Recipe(**saved["settings_"]["recipe"])})
    network = Network(schema, settings)
    network.restore(weights)
    catalogue = saved["catalogue_"] and Catalogue.from_dict(saved["catalogue_"])
    fitted = Fitted(schema, settings, network, Progress(**saved["progress_"]), catalogue)
    data_path = folder / f"{prefix}adata.h5ad"
    return fitted, data_path if saved["has_data_"] and data_path.exists() else None
