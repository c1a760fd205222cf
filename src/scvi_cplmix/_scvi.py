"""What scvi-tools asks of a model: a registry, a module and some attributes.

Its `AnnDataManager` is not used. It matches genes by position, writes to the objects that it
reads, copies views, and keeps every AnnData alive.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn

import scvi
import torch
from scvi.model._utils import parse_device_args
from scvi.module.base import BaseModuleClass

from scvi_cplmix._config import Settings
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Network


class CplMixModule(BaseModuleClass):
    """The network, as the type of module that scvi-tools expects."""

    def __init__(self, network: Network):
        super().__init__()
        self.network = network
        self.training = False


def registry(schema: Schema) -> dict[str, Any]:
    """The setup in scvi-tools' terms, for its viewers and its hub."""
    expression = {
        "data_registry": {"attr_name": "layers" if schema.layer else "X", "attr_key": schema.layer},
        "state_registry": {"column_names": schema.genes},
        "summary_stats": {"n_cells": schema.n_cells, "n_vars": len(schema.genes)},
    }
    return {
        "scvi_version": scvi.__version__,
        "model_name": "CplMixVI",
        "setup_method_name": "setup_anndata",
        "setup_args": schema.setup_args(),
        "field_registries": {"X": expression},
    }


def attributes(fitted: Fitted) -> dict[str, Any]:
    """The attributes that scvi-tools' base class reads."""
    settings = fitted.settings
    summary = (
        f"CplMixVI with {settings.n_arms} arms and {settings.n_states} states, "
        f"on {len(fitted.schema.genes):,} genes"
    )
    if fitted.catalogue is not None:
        summary += f". It has {len(fitted.types.names)} types"
    return {
        "registry_": registry(fitted.schema),
        "module": CplMixModule(fitted.network),
        "is_trained_": fitted.catalogue is not None,
        "train_indices_": fitted.training_rows,
        "validation_indices_": fitted.validation_rows,
        "_model_summary_string": summary,
    }


def init_params(settings: Settings) -> dict[str, Any]:
    """The model's arguments, as scvi-tools' hub shows them."""
    return {"kwargs": {}, "non_kwargs": asdict(settings)}


class NoManagerError(NotImplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr` and tab completion pass over it."""


def no_manager(name: str) -> Callable[..., NoReturn]:
    """A stand-in for a method of scvi-tools that works through its `AnnDataManager`."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NoManagerError(
            f"CplMixVI has no `{name}`, since it uses no AnnDataManager. Pass any AnnData straight "
            "to its methods, and see its setup with `view_anndata_setup()`."
        )

    return refuse


def chosen_accelerator(accelerator: str) -> str:
    """``"auto"`` is CUDA or the CPU. Lightning would also take Apple's MPS, which lacks float64."""
    if accelerator != "auto":
        return accelerator
    return "cuda" if torch.cuda.is_available() else "cpu"


def device(accelerator: str, index: int | str) -> torch.device:
    """The device that these arguments stand for in scvi-tools."""
    return parse_device_args(chosen_accelerator(accelerator), index, "torch", True)[2]
