"""Cell types and states from coupled mixture VAEs, as a scvi-tools model."""

from importlib import import_module
from typing import TYPE_CHECKING

from scvi_cplmix._config import RECIPES, Recipe, TypeRule
from scvi_cplmix._messages import InputError

if TYPE_CHECKING:
    from scvi_cplmix import datasets, pl
    from scvi_cplmix._model import CplMixVI

__version__ = "0.3.0"
__all__ = ["RECIPES", "CplMixVI", "InputError", "Recipe", "TypeRule", "datasets", "pl"]


def __getattr__(name: str) -> object:
    # On first use, so that importing the package loads neither scvi-tools nor scanpy.
    try:
        if name == "CplMixVI":
            return import_module("scvi_cplmix._model").CplMixVI
        if name in ("datasets", "pl"):
            return import_module(f"scvi_cplmix.{name}")
    except AttributeError as error:
        # Python would report it as a missing name, and hide the library that is at fault.
        raise ImportError(f"A library that scvi_cplmix needs failed to load: {error}") from error
    raise AttributeError(f"module 'scvi_cplmix' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
