import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex

from scvi_cplmix import InputError, pl
from tests.helpers import small, trained

NAME = r"$\oops$ L2/3"
PLOTS = {
    pl.history: (),
    pl.merges: (),
    pl.taxonomy: (),
    pl.consensus: (),
    pl.compare: ("cell_type",),
    pl.states: (NAME,),
    pl.traversal: (NAME,),
    pl.augmenter: (),
}


@pytest.fixture(autouse=True)
def _close():
    yield
    plt.close("all")


@pytest.fixture(scope="module", params=[1, 3])
def named(request):
    model = trained(small(n_types=request.param))
    model.rename_types({"0": NAME})
    return model


@pytest.mark.parametrize("plot", PLOTS)
def test_plots_render_and_take_axes(named, plot, monkeypatch):
    axes = np.ravel(plot(named, *PLOTS[plot], show=False))
    axes[0].figure.canvas.draw()
    assert axes[0].has_data() or axes[0].get_yticklabels()
    given = plt.subplots(len(axes))[1]
    assert list(np.ravel(plot(named, *PLOTS[plot], ax=given))) == list(np.ravel(given))
    monkeypatch.setattr(plt, "show", lambda: None)
    assert plot(named, *PLOTS[plot], show=True) is None


def test_plots_share_the_umaps_colours(adata, model):
    model.annotate(adata)
    colors = dict(zip(model.type_names, adata.uns["cplmix_colors"], strict=True))
    ticks = pl.taxonomy(model, show=False).yaxis.get_major_ticks()
    assert {t.label1.get_text(): to_hex(t.tick1line.get_markeredgecolor()) for t in ticks} == colors
    assert (
        to_hex(pl.states(model, "1", show=False).collections[0].get_facecolors()[0]) == colors["1"]
    )


def test_compare_shows_the_shares(model):
    np.testing.assert_array_equal(
        pl.compare(model, "cell_type", show=False).images[0].get_array(), np.eye(3)
    )
    assert [text.get_text() for text in pl.compare(model, "cell_type", show=False).texts] == [
        "100"
    ] * 3
    assert pl.compare(model, "state", show=False).images[0].get_array().shape == (3, 10)


def test_the_merges_that_were_not_made_name_their_types(model):
    first, last = (text.get_text() for text in pl.merges(model, show=False).texts)
    assert set(first.split(" | ")) < set(last.replace("+", " | ").split(" | ")) == {"0", "1", "2"}


def test_labels_do_not_overlap_at_120_types():
    model = trained(small(n_cells=1200, n_types=120), max_steps=4, n_types=120)
    for plot in (pl.taxonomy, pl.consensus):
        ax = plot(model, show=False)
        ax.figure.canvas.draw()
        boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
        assert len(boxes) == 120
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_unknown_names_are_refused(model):
    with pytest.raises(InputError, match="no type 'T'"):
        pl.traversal(model, "T")
    with pytest.raises(InputError, match="no gene or column 'CD4'"):
        pl.traversal(model, "0", genes="CD4")
    with pytest.raises(InputError, match="no column"):
        pl.compare(model, "leiden")
