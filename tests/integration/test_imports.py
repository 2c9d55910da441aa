"""`import storm_fast` works with only the required dependencies."""

import subprocess
import sys

OPTIONAL_PACKAGES = {
    "cloudpickle",
    "cupy",
    "dask",
    "distributed",
    "jax",
    "matplotlib",
    "numba",
    "pandas",
    "polars",
    "sklearn",
}


def test_import_loads_no_optional_package():
    script = "import sys, storm_fast; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    loaded_modules = set(output.split())
    assert "storm_fast" in loaded_modules
    assert not loaded_modules & OPTIONAL_PACKAGES
    assert not loaded_modules & {
        "narwhals",
        "scipy",
        "tqdm",
        "storm_fast._backends.cuda",
        "storm_fast._studies",
    }
