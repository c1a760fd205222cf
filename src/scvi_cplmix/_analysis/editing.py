"""The user's changes to the types. Each makes a new model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pandas.api.types import is_list_like

from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples
from scvi_cplmix._taxonomy.catalogue import Catalogue


def renamed(fitted: Fitted, names: Mapping[Any, str]) -> Fitted:
    """With other names for some types."""
    types = fitted.types
    renamed, dropped = list(types.leaf_names), list(types.dropped)
    for old, new in dict(names).items():
        if not isinstance(new, str) or not new.strip():
            raise InputError(f"The new name of type {old!r} must be text, not {new!r}.")
        for leaf in _leaves_called(types, old):
            renamed[leaf], dropped[leaf] = str(new), False
    return replace(fitted, catalogue=replace(types, leaf_names=renamed, dropped=dropped))


def _leaves_called(types: Catalogue, name: object) -> list[int]:
    """By their name, or else by their id. Dropped types answer too."""
    for keys in (types.leaf_names, map(str, types.ids)):
        if leaves := [leaf for leaf, key in enumerate(keys) if key == str(name)]:
            return leaves
    raise InputError(f"There is no type {name!r}. The types are {examples(types.names, 12)}.")


def without(fitted: Fitted, names: object) -> Fitted:
    """With some types dropped."""
    types, dropped = fitted.types, list(fitted.types.dropped)
    for name in names if is_list_like(names) else [names]:  # type: ignore[attr-defined]
        for leaf in _leaves_called(types, name):
            dropped[leaf] = True
    if all(dropped):
        raise InputError("At least one type must be left.")
    return replace(fitted, catalogue=replace(types, dropped=dropped))
