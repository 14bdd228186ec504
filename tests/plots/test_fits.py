import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imread
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import make_moons

from qiskit_learnobs import QNNClassifier, QNNRegressor
from qiskit_learnobs.plots import (
    plot_decision_boundary,
    plot_eigenvalues,
    plot_hermitian,
    plot_pauli_bars,
    plot_training,
    write_fit_plots,
)

X, y = make_moons(100, noise=0.2, random_state=0)


def history(*losses):
    return [
        {"epoch": epoch, "loss": loss, "min_eigenvalue": -epoch, "max_eigenvalue": 2 * epoch}
        for epoch, loss in enumerate(losses, 1)
    ]


def test_one_history_is_a_line_on_the_callers_axes(ax):
    assert plot_training(history(3, 2, 1), ax) is ax
    assert ax.lines[0].get_xydata().tolist() == [[1, 3], [2, 2], [3, 1]]
    assert not ax.collections


def test_several_histories_give_the_mean_within_one_standard_deviation(ax):
    plot_training([history(1, 2), history(3, 6, 5)], ax)
    assert ax.lines[0].get_ydata().tolist() == [2, 4, 5]
    band = ax.collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(4 + np.sqrt(8))


def test_both_ends_of_the_spectrum_share_a_colour(ax):
    plot_eigenvalues(history(1, 1), ax, label="learned")
    top, bottom = ax.lines
    assert (top.get_ydata().tolist(), bottom.get_ydata().tolist()) == ([2, 4], [-1, -2])
    assert top.get_color() == bottom.get_color()


def test_a_label_is_shown_as_typed(ax):
    plot_training(history(1), ax, label=r"_cost $\oops$")
    ax.figure.draw_without_rendering()
    assert "cost" in ax.get_legend().get_texts()[0].get_text()


def test_mistakes_are_named(ax):
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        plot_training(history(1), ax, metric="los")
    with pytest.raises(ValueError, match="history must be"):
        plot_training([], ax)


def test_curves_on_one_axes_have_markers_of_their_own(ax):
    for name in "abc":
        plot_eigenvalues(history(*range(30)), ax, label=name)
    assert [line.get_marker() for line in ax.lines] == list("ooss^^")


def test_a_negative_cell_can_be_told_in_grey(ax):
    plot_hermitian(SparsePauliOp("IIZ"), ax)
    middles = [segment.mean(axis=0).tolist() for segment in ax.collections[0].get_segments()]
    assert middles == [[1, 1], [3, 3], [5, 5], [7, 7]]


def test_the_heat_map_shows_the_part_asked_for_on_a_centred_scale(ax):
    plot_hermitian(SparsePauliOp(["Y", "Z"], [2, 1]), ax, part="imag")
    assert ax.images[0].get_array().tolist() == [[0, -2], [2, 0]]
    assert ax.images[0].get_clim() == (-2, 2)


def test_what_is_no_small_operator_is_refused(ax):
    with pytest.raises(ValueError, match=r"shaped \(2\^k"):
        plot_hermitian(np.eye(3), ax)
    with pytest.raises(ValueError, match="limited to 8"):
        plot_hermitian(SparsePauliOp("Z" * 40), ax)


def test_bars_are_the_largest_first(ax):
    plot_pauli_bars(SparsePauliOp(["IZ", "XI", "YY"], [1, -3, 0.5]), ax, top=2)
    assert [bar.get_height() for bar in ax.patches] == [-3, 1]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["XI", "IZ"]


def test_wide_paulis_name_their_qubits(ax):
    plot_pauli_bars(SparsePauliOp.from_sparse_list([("XZ", [3, 70], 2), ("", [], 1)], 100), ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["X3 Z70", "I"]


def test_pixels_are_grey_where_shot_noise_flips_the_class_and_else_in_its_colour(ax):
    model = QNNClassifier(random_state=0).fit(X, y)
    plot_decision_boundary(model, X, ax=ax, shots=32)
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    across, up = ax.transData.transform(X).T.astype(int)
    red, _, blue, _ = np.asarray(canvas.buffer_rgba())[::-1][up, across].T.astype(int)
    exact = model.predict(X)
    flips = np.mean(
        model.set_params(shots=32).predict(np.tile(X, (200, 1))).reshape(200, -1) != exact, 0
    )
    assert (flips > 0.1).sum() > 3
    assert (red == blue)[flips > 0.1].all()
    assert np.array_equal((red > blue)[red != blue], exact[red != blue] == 1)
    assert np.mean((red != blue)[flips == 0]) > 0.9


def test_it_needs_two_features(ax):
    with pytest.raises(ValueError, match=r"\(rows, 2\)"):
        plot_decision_boundary(QNNClassifier(), np.ones((4, 3)), ax=ax)


@pytest.mark.parametrize(
    ("model", "target", "names"),
    [
        (
            QNNClassifier(solver="gradient", max_epochs=2),
            np.array(["$\\a$", "_b"])[y],
            "training paulis hermitians boundary",
        ),
        (
            QNNRegressor("layered", num_qubits=9, observable="pairs", solver="observable"),
            y,
            "paulis",
        ),
    ],
)
def test_the_pictures_that_apply_are_written_without_the_backend(model, target, names, tmp_path):
    model.fit(X, target).set_params(backend="unreachable")
    written = write_fit_plots(model, tmp_path / "plots", X, target)
    assert [path.stem for path in written[::2]] == names.split()
    assert all(imread(path).std() > 0.05 for path in written[::2])
    assert all(path.read_bytes().startswith(b"%PDF") for path in written[1::2])
