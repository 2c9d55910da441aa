import numpy as np
import pytest
import storm_fast as sf
from matplotlib import pyplot
from matplotlib.figure import Figure
from storm_fast import plot
from storm_fast.datasets import Bowl

METHOD = sf.SVMR(0.05, 0.2, 4)
STUDY_ARGUMENTS = {"n": 20, "steps": 30, "repeats": 4}


@pytest.fixture
def ax():
    return Figure().subplots()


def get_band_limits(ax, x):
    vertices = ax.collections[0].get_paths()[0].vertices
    y_values = vertices[vertices[:, 0] == x, 1]
    return y_values.min(), y_values.max()


@pytest.mark.parametrize(
    ("plot_function", "study"),
    [
        (plot.convergence, sf.convergence),
        (plot.stability, sf.stability),
        (plot.gap, sf.generalization_gap),
        (plot.excess_risk, sf.excess_risk),
    ],
)
def test_plot_shows_study_curve_and_interval(plot_function, study, ax):
    result = study(Bowl(), METHOD, **STUDY_ARGUMENTS)
    assert plot_function(result, ax=ax) is ax
    assert np.array_equal(ax.lines[0].get_xydata().T, [result.steps, result.curve.value])
    assert get_band_limits(ax, 30) == (result.curve.low[-1], result.curve.high[-1])
    assert ax.get_legend() is None
    with pytest.raises(TypeError, match="results must be a"):
        plot_function([result], ax=ax)


def test_convergence_plots_optimality_gap_on_new_figure():
    pyplot.switch_backend("agg")
    result = sf.minimize(Bowl().sample(20), METHOD, steps=30)
    ax = plot.convergence(result, optimum=-5)
    assert np.array_equal(ax.lines[0].get_ydata(), result.history.objective + 5)
    assert ax.get_yscale() == "log"
    pyplot.close(ax.figure)


def test_labels_are_not_parsed_as_mathtext(ax, tmp_path):
    result = sf.convergence(Bowl(), METHOD, **STUDY_ARGUMENTS)
    labels = ["_first", r"from $5 to $\nonsense{", "<b>&"]
    plot.convergence({labels[0]: result}, ax=ax)
    plot.convergence(dict.fromkeys(labels[1:], result), ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels
    ax.figure.savefig(tmp_path / "figure.svg")


def test_estimator_error_plots_each_tracked_quantity(ax):
    result = sf.estimator_error(Bowl(2), METHOD, **STUDY_ARGUMENTS)
    plot.estimator_error(result, ax=ax)
    curves = {line.get_label(): line.get_ydata() for line in ax.lines}
    assert list(curves) == ["level 1 Jacobian", "level 1 value", "level 2 Jacobian"]
    assert np.array_equal(curves["level 2 Jacobian"], result.jacobian.value[:, 1])


def test_sweep_plots_one_curve_per_value_of_other_parameters(ax):
    grid = {"batch": [1, 4], "n": [400, 10, 40]}
    result = sf.sweep(sf.stability, Bowl(), METHOD, over=grid, steps=30, repeats=4, rows=4)
    plot.sweep(result, x="n", ax=ax)
    assert [line.get_label() for line in ax.lines] == ["batch = 1", "batch = 4"]
    expected = [[10, 40, 400], result.estimate().value[1, [1, 2, 0]]]
    assert np.array_equal(ax.lines[1].get_xydata().T, expected)
    assert ax.get_xscale() == "log"
    with pytest.raises(ValueError, match="'step' was not swept"):
        plot.sweep(result, x="step", ax=ax)
