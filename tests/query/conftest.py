import pytest

from scvi_cplmix import datasets
from tests.helpers import trained


@pytest.fixture(scope="session")
def study():
    """A reference with four types, and a new batch that has two more. Tests must not change it."""
    adata = datasets.simulate(2400, 400, 6, n_batches=3)
    is_query = adata.obs["batch"] == "batch 2"
    is_known = adata.obs["cell_type"].cat.codes < 4
    reference = trained(adata[~is_query & is_known].copy(), {"batch_key": "batch"})
    return reference, adata[is_query].copy()
