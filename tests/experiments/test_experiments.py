import json
import subprocess
import sys

import numpy as np
import pytest
import storm_fast as sf
from storm_fast.datasets import Quintic, split
from storm_fast.experiments._paper import run_seed
from storm_fast.experiments._report import estimate_log_slope


def run_command(*arguments):
    command = [sys.executable, "-m", "storm_fast.experiments", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_command_writes_figures_and_statistics(tmp_path):
    process = run_command(tmp_path, "--seeds", 2, "--workers", 2)
    assert process.returncode == 0, process.stderr
    statistics = json.loads((tmp_path / "numbers.json").read_text())
    figures = {path.stem for path in tmp_path.glob("*.png")}
    assert len(figures) == 6
    assert figures == set(statistics) - {"seeds", "repeats"}
    gaps = statistics["levels"]["curves"]["Number of levels: on the test rows"]
    assert gaps["x"] == list(range(1, 51))
    assert statistics["levels"]["findings"]["gap at K = 50"]["value"] == gaps["y"]["value"][-1]


def test_command_rejects_non_empty_output_directory(tmp_path):
    (tmp_path / "numbers.json").write_text("existing content")
    assert "--overwrite" in run_command(tmp_path).stderr
    assert (tmp_path / "numbers.json").read_text() == "existing content"


def test_seed_gap_matches_independent_runs():
    population = Quintic(10, seed=3)
    full_problem = population.sample(2000, seed=3)
    splits = {data: split(data, 0.4, seed=3) for data in full_problem.datasets}
    train, test = (
        full_problem.with_data({d: subsets[i] for d, subsets in splits.items()}) for i in (0, 1)
    )
    method = sf.SVMR(0.01, 0.1, 128, radius=50)
    points = [sf.minimize(train, method, steps=t, seed=3).x for t in range(491, 501)]

    def compute_true_coefficient_loss(problem):
        columns = problem.datasets[-1].columns
        return np.mean(
            (columns["powers"].values @ population.optimum - columns["y"].values[:, 0]) ** 2
        )

    gap = np.mean([test.value(x) - train.value(x) for x in points])
    seed_result = run_seed(3)
    actual = (
        seed_result.gap_by_levels[9],
        seed_result.gap_by_initial_batch[3],
        seed_result.gap_by_variance[-1],
    )
    assert actual == pytest.approx(
        [gap - compute_true_coefficient_loss(test) + compute_true_coefficient_loss(train)] * 3
    )


def test_log_slope_interval_has_nominal_coverage():
    rng, n = np.random.default_rng(0), np.array([10, 40, 160])
    slopes = [estimate_log_slope(n, rng.gamma(3, size=(50, 3)) * n**-0.7) for _ in range(400)]
    assert 0.92 < np.mean([slope.low < -0.7 < slope.high for slope in slopes]) < 0.98
