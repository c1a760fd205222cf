"""The model file: scvi-tools' layout, holding only tensors and plain values."""

from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import numpy as np
import torch

from scvi_cplmix import _scvi
from scvi_cplmix._config import Recipe, Settings, TypeRule
from scvi_cplmix._data.covariates import Covariates
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._fitted.progress import Progress
from scvi_cplmix._io import migrations
from scvi_cplmix._io.legacy import ComponentsAndScores
from scvi_cplmix._messages import InputError
from scvi_cplmix._taxonomy.catalogue import Catalogue

FORMAT_VERSION = 3
# A name or a number that the user gave as a NumPy scalar is stored as one.
NUMPY_SCALARS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(code)) for code in "?ilfdU"),
]


class Saved(NamedTuple):
    """What a model file holds, in today's format."""

    weights: dict[str, torch.Tensor]
    attributes: dict[str, Any]

    @property
    def progress(self) -> Progress:
        """Which model it is, and how far it had come."""
        return Progress(**self.attributes["progress_"])

    @property
    def data_file(self) -> str | None:
        """The name, without the prefix, of the file that holds the model's cells."""
        return self.attributes["data_file_"]

    def fitted(self) -> Fitted:
        """The model."""
        saved = self.attributes
        covariates = Covariates(**saved["schema_"]["covariates"])
        schema = Schema(**saved["schema_"] | {"covariates": covariates})
        choices = saved["settings_"]["recipe"]
        rule = choices["type_rule"] and TypeRule(**choices["type_rule"])
        recipe = Recipe(**choices | {"type_rule": rule})
        settings = Settings(**saved["settings_"] | {"recipe": recipe})
        projection = None
        if (components := self.weights.get("rna.projection.components")) is not None:
            projection = ComponentsAndScores(*components.shape)
        network = Network(schema, settings, projection)
        network.restore(self.weights)
        catalogue = saved["catalogue_"] and Catalogue.from_dict(saved["catalogue_"])
        rows = (None if part is None else part.numpy() for part in saved["rows_"])
        return Fitted(schema, settings, network, self.progress, catalogue, *rows)


def serialised(fitted: Fitted, data_file: str | None, save_kwargs: dict[str, Any]) -> bytes:
    """The bytes of a model file. Writing them ourselves tells why a write failed."""
    torch.save(_content(fitted, data_file), buffer := BytesIO(), **save_kwargs)
    return buffer.getvalue()


def _content(fitted: Fitted, data_file: str | None) -> dict[str, Any]:
    split = fitted.training_rows, fitted.validation_rows
    return {
        "model_state_dict": fitted.network.state_dict(),
        "var_names": list(fitted.schema.genes),
        "attr_dict": {
            "format_version_": FORMAT_VERSION,
            "registry_": _scvi.registry(fitted.schema),
            "is_trained_": fitted.catalogue is not None,
            "init_params_": _scvi.init_params(fitted.settings),
            "data_file_": data_file,
            "rows_": [None if rows is None else torch.tensor(rows) for rows in split],
            "schema_": asdict(fitted.schema),
            "settings_": asdict(fitted.settings),
            "progress_": asdict(fitted.progress),
            "catalogue_": fitted.catalogue and asdict(fitted.catalogue),
        },
    }


def read(path: Path) -> Saved:
    """A model file of any released format."""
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
    for migrate in migrations.STEPS[version - 1 :]:
        migrate(weights, saved)
    return Saved(weights, saved)
