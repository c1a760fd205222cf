"""The user's changes to the types. Each makes a new model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError


def renamed(fitted: Fitted, names: Mapping[Any, str]) -> Fitted:
    """With other names for some types."""
    present = fitted.types.leaf_names
    renamed = list(present)
    for old, new in dict(names).items():
        if not isinstance(new, str) or not new.strip():
            raise InputError(f"The new name of type {old!r} must be text, not {new!r}.")
        by_name = [k for k, name in enumerate(present) if name == str(old)]
        by_number = [k for k in range(len(present)) if str(k) == str(old)]
        for k in by_name or by_number or [fitted.types.position(old)]:
            renamed[k] = str(new)
    return replace(fitted, catalogue=replace(fitted.types, leaf_names=renamed))
