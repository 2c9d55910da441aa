"""The stability benchmark's JAX peer: all the runs of one seed in one jitted program.

Each batch is gathered once for all runs, so its dot products become matrix products. Each run moves
the weight of its replaced row to its replacement row. Gradients are derived by hand.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from step_cases import BETA, RIDGE, RISK_AVERSION, SHIFT_COUNT, TEMPERATURE, Case, Data
from step_jax import project_simplex, take_rows


class Batch:
    """One run's view of a shared batch, with the row at index `row` replaced by `fresh`."""

    def __init__(self, columns, index, row, fresh):
        is_replaced = (index == row).astype(columns[0].dtype)
        self.rows = [take_rows(column, index) for column in columns]
        self.replaced_row = [take_rows(column, row) for column in columns]
        self.fresh = fresh
        self.weights = (1 - is_replaced) / len(index)
        self.replaced_weight = is_replaced.mean()

    def compute_mean(self):
        """Return the batch mean of the first column."""
        return self.rows[0].mean(0) + self.replaced_weight * (self.fresh[0] - self.replaced_row[0])

    def reduce_terms(self, compute_terms):
        """Return the batch mean of each per-row term, then of the last term times the first column.

        `compute_terms(*columns)` returns the per-row terms.
        """
        shared_terms = [term * self.weights for term in compute_terms(*self.rows)]
        fresh = [term * self.replaced_weight for term in compute_terms(*self.fresh)]
        means = [
            shared_term.sum() + fresh_term
            for shared_term, fresh_term in zip(shared_terms, fresh, strict=True)
        ]
        return *means, shared_terms[-1] @ self.rows[0] + fresh[-1] * self.fresh[0]


def build_logistic(case, data):
    def update_state(v, new_x, old_x, create_batch, index, one_minus_beta):
        def compute_terms(x, y):
            return (
                one_minus_beta * y / (1 + jnp.exp(y * (x @ old_x)))
                - y / (1 + jnp.exp(y * (x @ new_x))),
            )

        return one_minus_beta * v + create_batch(index[0]).reduce_terms(compute_terms)[-1]

    return jnp.zeros(case.d, case.dtype), update_state, lambda v, x: v + RIDGE * x


def build_robust(case, data):
    def compute_tilted_loss(z, y):
        odds = jnp.exp(-y * z)
        value = jnp.exp(jnp.log(1 + odds) / TEMPERATURE)
        return value, -y / TEMPERATURE * value * odds / (1 + odds)

    def update_state(state, new_x, old_x, create_batch, index, one_minus_beta):
        def compute_terms(x, y):
            return [
                a - one_minus_beta * b
                for a, b in zip(
                    compute_tilted_loss(x @ new_x, y),
                    compute_tilted_loss(x @ old_x, y),
                    strict=True,
                )
            ]

        value, _, jacobian = create_batch(index[0]).reduce_terms(compute_terms)
        return one_minus_beta * state[0] + value, one_minus_beta * state[1] + jacobian

    state = jnp.zeros((), case.dtype), jnp.zeros(case.d, case.dtype)
    return state, update_state, lambda state, x: TEMPERATURE / state[0] * state[1]


def build_portfolio(case, data):
    is_semideviation = case.objective == "semideviation"

    def update_state(state, new_x, old_x, create_batch, index, one_minus_beta):
        old_mu, v_mean, risk, derivative, v_risk = state
        row_mean = create_batch(index[0]).compute_mean()
        mu = row_mean @ (new_x - one_minus_beta * old_x) + one_minus_beta * old_mu

        def compute_terms(r):
            if not is_semideviation:
                return 0, 2 * RISK_AVERSION * (
                    r @ (new_x - one_minus_beta * old_x) - (mu - one_minus_beta * old_mu)
                )
            new_shortfall = jnp.minimum(r @ new_x - mu, 0)
            old_shortfall = jnp.minimum(r @ old_x - old_mu, 0)
            value = new_shortfall**2 - one_minus_beta * old_shortfall**2
            return value, 2 * (new_shortfall - one_minus_beta * old_shortfall)

        value, derivative_update, jacobian = create_batch(index[1]).reduce_terms(compute_terms)
        v_mean = one_minus_beta * v_mean + (1 - one_minus_beta) * row_mean
        return (
            mu,
            v_mean,
            one_minus_beta * risk + value,
            one_minus_beta * derivative + derivative_update,
            one_minus_beta * v_risk + jacobian,
        )

    def compute_gradient(state, x):
        _, v_mean, risk, derivative, v_risk = state
        outer_derivative = 0.5 * lax.rsqrt(risk) if is_semideviation else 1
        return outer_derivative * v_risk - (outer_derivative * derivative + 1) * v_mean

    scalar, vector = jnp.zeros((), case.dtype), jnp.zeros(case.d, case.dtype)
    return (scalar, vector, scalar, scalar, vector), update_state, compute_gradient


def build_chain(case, data):
    def update_state(state, new_x, old_x, create_batch, index, one_minus_beta):
        # The shifts do not depend on the replaced row, so vmap computes them once.
        old_shift, v = state
        noise_means = take_rows(
            data[2], jnp.arange(SHIFT_COUNT)[:, None], index[:SHIFT_COUNT]
        ).mean(1)
        shift = one_minus_beta * old_shift + (1 - one_minus_beta) * noise_means.sum(0)
        point = new_x + shift - one_minus_beta * (old_x + old_shift)
        jacobian = create_batch(index[SHIFT_COUNT]).reduce_terms(
            lambda x, y: (x @ point - (1 - one_minus_beta) * y,)
        )[-1]
        return shift, one_minus_beta * v + jacobian

    vector = jnp.zeros(case.d, case.dtype)
    return (vector, vector), update_state, lambda state, x: state[1]


def sample_indices(seed, shape, n):
    """Reproduce storm_fast's row indices by step, stream and slot; faster than `jax.random`."""

    def mix_bits(z):
        z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        return z ^ (z >> 31)

    golden_gamma, stride = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1342543DE82EF95)
    step_index, stream, slot = jnp.ix_(*(jnp.arange(size, dtype=jnp.uint64) for size in shape))
    key = mix_bits(mix_bits(jnp.uint64(seed) + golden_gamma) + (stream + 1) * golden_gamma)
    bits = mix_bits(lax.optimization_barrier(key) + step_index * stride + slot * golden_gamma)
    return (((bits >> 32) * n + (((bits & 0xFFFFFFFF) * n) >> 32)) >> 32).astype(jnp.int32)


def build_jobs(case: Case, data: Data, rows, fresh: Data, step_count: int, seed_count: int) -> list:
    """Return a job that computes the distances for each layout: run axis first, and last.

    Run 0 is the base run: it replaces row 0 by itself.
    """
    build_objective = {
        "logistic": build_logistic,
        "kl-robust": build_robust,
        "chain": build_chain,
    }.get(case.objective, build_portfolio)
    rows = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.asarray(rows, jnp.int32)])
    fresh = [
        jnp.concatenate([column[:1], fresh_column])
        for column, fresh_column in zip(data, fresh, strict=False)
    ]
    arguments = jax.device_put((data, rows, fresh))

    @functools.partial(jax.jit, static_argnames="runs_last")
    def compute_distances(data, rows, fresh, seed, runs_last):
        indices = sample_indices(
            seed, (step_count + 1, case.stream_count, case.batch), len(data[0])
        )
        state, update_state, compute_gradient = build_objective(case, data)
        x0 = jnp.asarray(case.x0, case.dtype)

        def advance_run(state, new_x, old_x, index, row, fresh, one_minus_beta):
            create_batch = functools.partial(Batch, data[: len(fresh)], row=row, fresh=fresh)
            return new_x, update_state(state, new_x, old_x, create_batch, index, one_minus_beta)

        def initialize_run(row, fresh):
            return advance_run(state, x0, x0, indices[0], row, fresh, 0.0)

        def take_step(carry, index, row, fresh):
            old_x, state = carry
            new_x = old_x - case.step * compute_gradient(state, old_x)
            new_x = project_simplex(new_x) if case.is_on_simplex else new_x
            return advance_run(state, new_x, old_x, index, row, fresh, 1 - BETA)

        def run_scan(row, fresh):
            return lax.scan(
                lambda carry, index: (take_step(carry, index, row, fresh), None),
                initialize_run(row, fresh),
                indices[1:],
            )

        if runs_last:
            step_all_runs = jax.vmap(take_step, (-1, None, 0, -1), -1)
            transposed_fresh = [column.T for column in fresh]
            initial_carry = jax.vmap(initialize_run, out_axes=-1)(rows, fresh)
            final_carry, _ = lax.scan(
                lambda carry, index: (step_all_runs(carry, index, rows, transposed_fresh), None),
                initial_carry,
                indices[1:],
            )
            x = final_carry[0].T
        else:
            x = jax.vmap(run_scan)(rows, fresh)[0][0]
        return jnp.linalg.norm(x[1:] - x[0], axis=1)

    def run_study(runs_last: bool):
        distances = [
            compute_distances(*arguments, seed, runs_last=runs_last) for seed in range(seed_count)
        ]
        return jax.device_get(distances)

    return [functools.partial(run_study, runs_last) for runs_last in (False, True)]
