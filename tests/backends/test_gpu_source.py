"""NVRTC compiles the generated kernels, and the emulator detects injected faults."""

import re

import numpy as np
import pytest
import storm_fast as sf
from storm_fast import problems
from storm_fast._backends import get_backend
from storm_fast._backends.cuda import arrays, device
from storm_fast._backends.cuda.kernel_source import KernelOptions
from storm_fast._backends.cuda.launch import create_block_launch, create_grid_launch
from storm_fast._backends.cuda.runs import get_kernel_options
from storm_fast._backends.cuda.uploads import CallScope
from storm_fast._optimize.settings import build_engine_settings
from storm_fast._problem.problem import get_compiled
from storm_fast.schedules import Adaptive

from tests.support.cuda_emulator import emulator, nvrtc, requires_emulator
from tests.support.gpu_cases import PROBLEM_FACTORIES, make_data

pytestmark = [requires_emulator, pytest.mark.usefixtures("cupy")]

SVMR = sf.SVMR(0.1, 0.1, 4)
SPLIT_SARAHC, CLIPPED_NASA = sf.SARAHC(1, 1, 2, (3, 4, 5)), sf.NASA(0.1, 0.1, 4, radius=1)


@pytest.fixture
def h100(cupy):
    vars(emulator.hardware).update(
        multiprocessor_count=132, max_block_size=1024, shared_bytes=227 << 10
    )


def assert_sources_compile(architecture):
    """Compile every source passed to CuPy, and check that a block fits in the register file."""
    assert emulator.sources
    for source, options in emulator.sources:
        log = nvrtc.compile_source(architecture, source, options)
        block_size = int(re.search(r"BLOCK_SIZE = (\d+)", source)[1])
        assert block_size * int(re.search(r"Used (\d+) registers", log)[1]) <= 65536


def generate_kernel(problem, method, run_count=1):
    model = get_compiled(problem).to_backend(get_backend("cuda")).model
    data, settings = (
        model.get_run_data(CallScope(None)),
        method and build_engine_settings(get_compiled(problem), method, steps=1)[0],
    )
    config = (
        create_grid_launch()
        if run_count == 1
        else create_block_launch(data, model.state_size, run_count, 4)
    )
    options = (
        get_kernel_options(settings)._replace(records_points=run_count > 1)
        if method
        else KernelOptions("evaluate")
    )
    model.compile(settings, options, data, config, with_gradient=not method)


def test_factories_cover_all_predefined_problems():
    assert sorted(PROBLEM_FACTORIES) == sorted(problems.__all__)


@pytest.mark.parametrize("name", PROBLEM_FACTORIES)
def test_nvrtc_accepts_predefined_problem(h100, name):
    problem = PROBLEM_FACTORIES[name](*make_data(100, np.float32 if len(name) % 2 else np.float64))
    # The emulator passes each source to NVRTC's front end.
    generate_kernel(problem, None)
    generate_kernel(problem, SVMR)
    generate_kernel(problem, SVMR, run_count=4096)
    assert len(emulator.sources) == 3


# Together, these instantiate the templates of source/ for every launch configuration and storage.
@pytest.mark.parametrize(
    ("architecture", "name", "d", "options", "method", "run_count"),
    [
        (90, "multinomial_logistic", 100, {}, None, 1),
        (90, "mean_semideviation", 100, {}, SVMR, 1),
        (90, "robust_logistic", 20, {}, SVMR, 4096),
        (75, "group_robust", 5, {"row_weights": range(1, 10)}, SPLIT_SARAHC, 1),
        (75, "least_squares", 11_000, {}, SVMR, 1),
        (100, "mean_variance", 700, {"domain": sf.Simplex(1, -1, 1)}, CLIPPED_NASA, 9),
        (100, "logistic", 3, {}, sf.STORM(Adaptive(1, 1, 1), 0.1, 1), 1),
    ],
)
def test_nvrtc_generates_machine_code(h100, architecture, name, d, options, method, run_count):
    arrays = make_data(d, np.float32 if d > 100 else np.float64, n=9)
    generate_kernel(PROBLEM_FACTORIES[name](*arrays, **options), method, run_count)
    assert_sources_compile(architecture)


@pytest.mark.parametrize("architecture", [75, 100])
def test_nvrtc_generates_machine_code_of_array_kernels(h100, architecture):
    properties = device.get_device_properties()
    arrays._compile_momentum_kernel.__wrapped__(properties, 4, 8, 4)
    for domain, size in [(sf.Ball(1), 5), (sf.L1Ball(1), 10**5), (sf.Box(0, 1), 5)]:
        arrays._compile_projection_kernel.__wrapped__(properties, domain, (size,))
    assert_sources_compile(architecture)


def test_emulator_rejects_source_that_nvrtc_rejects():
    # Valid for g++.
    source = 'extern "C" __global__ void probe(double* x) { try { *x = 1; } catch (...) {} }'
    with pytest.raises(AssertionError, match="exception handling"):
        device.Kernel(source, "probe", 64, 0, is_cooperative=False)


def launch_test_kernel(body, *args, block_count=1, shared_bytes=1024, is_cooperative=False):
    source = f"""
        constexpr int BLOCK_SIZE = 64;
        {device.read_source_file("thread_groups.cuh")}
        extern "C" __global__ void probe(double* x, GridMemory* grid, i64 fault) {{
            double* const shared = reinterpret_cast<double*>(shared_memory) + 16;
            const int i = threadIdx.x;
            {body}
        }}"""
    kernel = device.Kernel(source, "probe", 64, shared_bytes, is_cooperative)
    x = emulator.empty(64)
    x[:32] = 0
    kernel(block_count, x, emulator.zeros(32, np.uint64), *args)


FAULTS = {
    "shared[i] = 1; x[i] = shared[i ^ 1];": "uninitialised|race",
    "shared[i] = 1; __syncthreads(); x[i] = shared[i ^ 1]; shared[i] = 2;": "race",
    "shared[i] = 1; __syncthreads(); x[i] = shared[i ^ 32]; __syncwarp(); shared[i] = 2;": "race",
    "shared[i] = 1; __syncthreads(); x[i] = shared[0]; __syncwarp(); if (!i) *shared = 2;": "race",
    "x[i] += 1;": "uninitialised",
    "x[i + 1] = 1;": "out of bounds",
    "shared[2 * i] = 1;": "out of bounds",
    "*reinterpret_cast<double*>(reinterpret_cast<int*>(x) + 1) = 1;": "misaligned",
    "if (i < 32) __syncthreads();": "deadlock",
    "if (i < 32) { __syncthreads(); x[i] = 1; } else { __syncthreads(); }": "divergent",
    "if (i % 2) { __syncwarp(); x[i] = 1; } else { __syncwarp(); }": "divergent",
    "if (i % 2) x[i] = __shfl_xor_sync(FULL_WARP_MASK, 1.0, 1);": "deadlock",
    "x[i] = 1; __syncthreads(); shared[i] = __ldg(x);": "__ldg",
}


@pytest.mark.parametrize("body", FAULTS)
def test_emulator_detects_injected_fault(body):
    cases = " ".join(f"if (fault == {index}) {{ {fault} }}" for index, fault in enumerate(FAULTS))
    with pytest.raises(emulator.KernelFault, match=FAULTS[body]):
        launch_test_kernel(cases, list(FAULTS).index(body))


def test_emulator_checks_grid_barriers_and_launch_arguments():
    body = """
        Grid::attach(grid);
        if (blockIdx.x == 0) x[i] = 1;
        if (!fault) Grid::sync();
        if (blockIdx.x == 1) x[i] = 2;"""
    launch_test_kernel(body, 0, block_count=2, is_cooperative=True)
    with pytest.raises(emulator.KernelFault, match="race"):
        launch_test_kernel(body, 1, block_count=2, is_cooperative=True)
    with pytest.raises(emulator.KernelFault, match="spin limit"):
        launch_test_kernel(body, 0, block_count=2)
    for invalid_options in ({"block_count": 4, "is_cooperative": True}, {"shared_bytes": 1 << 20}):
        with pytest.raises(AssertionError):
            launch_test_kernel(body, 0, **invalid_options)
    with pytest.raises(AssertionError, match="float64 for int64"):
        launch_test_kernel(body, 0.0)
