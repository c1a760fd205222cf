import torch
from hypothesis import given
from hypothesis import strategies as st

from scvi_cplmix._features.cells import Cells, group_sums
from scvi_cplmix._taxonomy.routing import Division, Routing

N_LEAVES = 6
LEAF = st.integers(0, N_LEAVES - 1)
LEAVES = st.lists(LEAF, min_size=1, max_size=3, unique=True)


def routing_of(steps):
    torch.manual_seed(0)
    divisions = [
        Division(torch.tensor(a), torch.tensor(b), torch.randn(4, len(b)), torch.zeros(len(b)))
        for a, b in steps
    ]
    return Routing(torch.arange(3), torch.ones(3), torch.ones(3), divisions)


@given(
    st.lists(st.tuples(LEAVES, LEAVES), max_size=6),
    st.lists(st.integers(0, 1), min_size=N_LEAVES, max_size=N_LEAVES),
)
def test_a_shortened_way_ends_in_the_same_groups(steps, groups):
    routing, groups = routing_of(steps), torch.tensor(groups)
    cells, of_categories = Cells.plain(torch.randn(200, 4)), torch.rand(200, 3)
    full, short = (
        (
            groups[way.leaves(of_categories, cells)],
            group_sums(way.probabilities(of_categories, cells, N_LEAVES).T, groups, 2),
        )
        for way in (routing, routing.towards(groups))
    )
    torch.testing.assert_close(short, full)


def test_divisions_within_a_group_are_skipped_unless_a_later_one_needs_them():
    routing, groups = routing_of([([0], [0, 3]), ([1], [1, 4]), ([4], [4, 5])]), [0, 1, 2, 0, 1, 3]
    assert [d.sources.tolist() for d in routing.towards(torch.tensor(groups)).divisions] == [
        [1],
        [4],
    ]
