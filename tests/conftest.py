import signal
import sys

import pytest
from storm_fast._problem import program_cache, solver_cache

from tests.support.cuda_emulator import REAL_GPU, emulator, find_skip_reason


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: uses the `cupy` fixture")


def pytest_itemcollected(item):
    if "cupy" in item.fixturenames:
        item.add_marker("gpu")


@pytest.fixture
def cupy(monkeypatch):
    """The module that storm_fast imports as `cupy`: the emulator, or CuPy on a real GPU."""
    if reason := find_skip_reason():
        pytest.skip(reason)
    if not REAL_GPU:
        emulator.reset()
        monkeypatch.setitem(sys.modules, "cupy", emulator)
    return __import__("cupy")


# Background jobs of a shell ignore SIGINT, which would hang the tests that send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def compilations(monkeypatch):
    """The name of each compiler entry point that is called."""
    calls = []

    def record_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or function(*args))

    record_calls(program_cache, "compile_objective")
    record_calls(solver_cache, "build_solver_programs")
    return calls
