"""The interface that every device implements, and the records that cross it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from .._data.table import Table
from .._ir.objective import CompiledObjective
from .._ir.program import Program
from .._methods.settings import EngineSettings
from .._utils.types import Floats, Ints
from .extension import SolverState, TaskHandle

# Receives the completed fraction of the work, and raises to cancel it.
type ProgressCallback = Callable[[float], None]
# Returns a context in which a call's scope is current in the entering thread.
type ScopeActivator = Callable[[], AbstractContextManager[object]]


class BoundModel(Protocol):
    """An objective bound to tables on one device."""

    @property
    def state_size(self) -> int: ...

    def evaluate(self, x: Floats, with_gradient: bool, threads: int, /) -> tuple[float, Floats]:
        """Return the value with its L1 terms, and the gradient without them, on all rows."""

    def project(self, x: Floats, /) -> Floats:
        """Return the projection of `x` onto the variables' domains."""

    def find_initial_point(self, threads: int, /) -> Floats:
        """Return the projection of 0, perturbed until the value and gradient are finite."""


class Engine(Protocol):
    """An iterative algorithm that Python advances in time slices."""

    @property
    def step(self) -> int: ...

    @property
    def rows_read(self) -> int: ...

    @property
    def finished(self) -> bool:
        """Whether a termination criterion has been met."""

    def advance(self, end_step: int, seconds: float, /) -> None:
        """Run to `end_step` and record it, or for about `seconds` if that is shorter."""

    def x(self) -> Floats:
        """Return the current iterate."""

    def history(self) -> Floats:
        """Return five values per record: step, rows read, seconds, objective, gradient norm."""


class MethodEngine(Engine, Protocol):
    """The engine of a named method. `advance` raises `Diverged(step, level)`."""

    def output(self) -> Floats:
        """Return the point that `EngineSettings.output` selects."""

    def create_snapshot(self) -> tuple[Floats, Floats, list[int], list[float]]:
        """Return the fields of a `RunSnapshot`."""


class RunCounts(NamedTuple):
    step_count: int
    rows_read: int
    # Steps at which a Jacobian was clipped to the radius.
    clip_count: int
    reset_count: int
    rescale_count: int
    restart_count: int


class RunAccumulators(NamedTuple):
    # The sum of squared gradient norms of the adaptive schedule.
    squared_norm_sum: float
    divergence_threshold: float
    # The total weight of the averaged output.
    output_weight: float


class RunSnapshot(NamedTuple):
    """The complete state of a named method's engine."""

    state: Floats
    output: Floats
    counts: RunCounts
    accumulators: RunAccumulators


class SolverSnapshot(NamedTuple):
    """The complete state of the default solver."""

    # An array if it was read from a checkpoint.
    state: SolverState | Floats
    x: Floats
    step_count: int
    rows_read: int
    tol: float


class ExternalPasses(NamedTuple):
    """Full-data evaluations that the default solver delegates to a device."""

    # Returns the value with its L1 terms, and the gradient without them.
    evaluate: Callable[[Floats], tuple[float, Floats]]
    # Returns the same function for a smoothed program. It also takes the smoothing parameters.
    bind_smoothed: Callable[[Program], Callable[[Floats, Floats], tuple[float, Floats]]]


class Oracle[T: Table](NamedTuple):
    """The sources of the default solver's values and derivatives."""

    # The rows that the solver reads on the host: a sample if `external_passes` is set.
    host_tables: Sequence[T]
    external_passes: ExternalPasses | None


class BatchModel(NamedTuple):
    """A model in a batch. Models with equal `program_key` can share compiled kernels."""

    model: BoundModel
    program_key: str


class RunRequest(NamedTuple):
    model: BatchModel
    settings: EngineSettings
    x0: Floats
    # Increasing. The last step ends the run.
    record_steps: Ints


class CouplingRequest(NamedTuple):
    """Coupled run i reads row i of the fresh table wherever `base` reads row `rows[i]`."""

    base: RunRequest
    table_index: int
    rows: Ints
    # The model of `base` with only table `table_index` replaced.
    fresh_model: BoundModel
    # By run: the initial values of the auxiliary variables, which a distance excludes.
    auxiliary_values: Floats


class CouplingOutput(NamedTuple):
    # The coupled runs of one partition.
    run_indices: Ints
    # Their distances from the base run, by run, seed and recorded step.
    distances: Floats
    # The base run's last output, by seed.
    base_outputs: Floats


class Backend(Protocol):
    """A device. Its methods accept only models that its `bind` returned."""

    @property
    def name(self) -> str:
        """The value of the `device` argument that selects this backend."""

    @property
    def is_batched(self) -> bool:
        """Whether runs are parallelised by submitting many per call instead of one per thread."""

    def check_support(self, objective: CompiledObjective, tables: Sequence[Table]) -> None:
        """Raise ValueError unless the device can execute `objective` on `tables`."""

    def bind(
        self,
        objective: CompiledObjective,
        tables: Sequence[Table],
        source: BoundModel | None = None,
    ) -> BoundModel:
        """Bind `objective` to `tables`. `source` is their model on another backend, for reuse."""

    def evaluate(
        self, models: Sequence[BatchModel], points: Floats, threads: int, report: ProgressCallback
    ) -> Floats:
        """Return the objective of `models[i]` at each of `points[i]`."""

    def create_run(
        self, model: BoundModel, settings: EngineSettings, threads: int, start: Floats | RunSnapshot
    ) -> MethodEngine:
        """Start a named method at a point, or resume it. Raises `Diverged(0, level)`."""

    def create_oracle[T: Table](
        self, model: BoundModel, objective: CompiledObjective, tables: Sequence[T], seed: int
    ) -> Oracle[T]:
        """Return the default solver's oracle. `seed` determines any row sample."""

    def run_batch(
        self,
        requests: Sequence[RunRequest],
        records_states: bool,
        threads: int,
        report: ProgressCallback,
    ) -> Floats:
        """Return each run's output, or its state, at the `record_steps` common to all requests.

        Raises `Diverged(step, level, request_index)`.
        """

    def prepare_coupling(self, request: CouplingRequest) -> Any:
        """Compile `request` for `run_coupled`. Threads may share the result."""

    def run_coupled(
        self, coupling: Any, seeds: Sequence[int], partition: tuple[int, int], handle: TaskHandle
    ) -> CouplingOutput:
        """Execute the coupled runs in `partition`, which is (index, count).

        A batched backend takes a single partition, and any other backend a single seed. Raises
        `Diverged(step, level, seed_index, run_index)`, where the base run's index is None.
        """

    def create_call_scope(self, tables: Sequence[Table] | None) -> ScopeActivator:
        """Begin a call that reads `tables`, or any table if `tables` is None.

        Operations in the scope use the caller's current device, and share one device copy of each
        host column. An operation outside any scope makes its own copy.
        """
