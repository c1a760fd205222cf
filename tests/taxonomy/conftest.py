from copy import deepcopy

import pytest

from scvi_cplmix import datasets
from tests.helpers import trained


@pytest.fixture(scope="package")
def families():
    """Ten types in two families, with gradients that give fine types. Tests must not change it."""
    adata = datasets.simulate(1200, 400, 10, hierarchy=True, type_strength=1.5, state_strength=0.6)
    return trained(adata, max_steps=5)


@pytest.fixture
def editable(families):
    return deepcopy(families)
