"""The step benchmark's JAX peer: one jitted `lax.scan` per objective.

The gradients are derived by hand, both points share one gather and one product with its transpose,
and all arithmetic is in the data's dtype. Each builder returns the initial state and three
functions: the estimator update for one batch, the chain-rule gradient, and the exact objective.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from step_cases import (
    BETA,
    RIDGE,
    RISK_AVERSION,
    SHIFT_COUNT,
    TEMPERATURE,
    Case,
    Data,
    Runner,
    RunResult,
)

jax.config.update("jax_enable_x64", True)


def take_rows(array, *index):
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def project_simplex(x):
    """Project `x` onto the simplex without sorting, which is slow in XLA."""
    if len(x) <= 32:
        is_active = (x >= x[:, None]).astype(x.dtype)
        return jnp.maximum(x - (((is_active * x).sum(1) - 1) / is_active.sum(1)).max(), 0)

    def take_newton_step(state):
        threshold, previous_count, _ = state
        is_active = (x > threshold).astype(x.dtype)
        active_count = is_active.sum()
        return ((is_active * x).sum() - 1) / active_count, active_count, previous_count

    def take_monotone_step(state):
        # Rounding could lower the threshold, and the loop would then cycle.
        threshold, *counts = take_newton_step(state)
        return jnp.maximum(threshold, state[0]), *counts

    zero = jnp.zeros((), x.dtype)
    threshold, *_ = lax.while_loop(
        lambda s: s[1] != s[2], take_monotone_step, take_newton_step((zero, zero, zero))
    )
    return jnp.maximum(x - threshold, 0)


def build_logistic(case, data):
    features, labels = data

    def update_state(v, new_x, old_x, index, one_minus_beta):
        rows, y = take_rows(features, index[0]), take_rows(labels, index[0])
        new_derivative, old_derivative = (
            -y / (1 + jnp.exp(y * (rows @ w))) for w in (new_x, old_x)
        )
        return (
            one_minus_beta * v
            + ((new_derivative - one_minus_beta * old_derivative) / case.batch) @ rows
        )

    def compute_objective(x):
        return jax.nn.softplus(-labels * (features @ x)).mean() + RIDGE / 2 * (x @ x)

    return (
        jnp.zeros(case.d, case.dtype),
        update_state,
        lambda v, x: v + RIDGE * x,
        compute_objective,
    )


def build_robust(case, data):
    features, labels = data

    def compute_terms(z, y):
        odds = jnp.exp(-y * z)
        tilted_loss = jnp.exp(jnp.log(1 + odds) / TEMPERATURE)
        return tilted_loss, -y / TEMPERATURE * tilted_loss * odds / (1 + odds)

    def update_state(state, new_x, old_x, index, one_minus_beta):
        u, v = state
        rows, y = take_rows(features, index[0]), take_rows(labels, index[0])
        (value, derivative), (old_value, old_derivative) = (
            compute_terms(rows @ new_x, y),
            compute_terms(rows @ old_x, y),
        )
        value, error = value.mean(), u - old_value.mean()
        one_minus_beta = (value + one_minus_beta * error > 0).astype(
            u.dtype
        ) * one_minus_beta  # Reset outside log's domain.
        return value + one_minus_beta * error, one_minus_beta * v + (
            (derivative - one_minus_beta * old_derivative) / case.batch
        ) @ rows

    def compute_objective(x):
        loss = jax.nn.softplus(-labels * (features @ x))
        return TEMPERATURE * jnp.log(jnp.exp(loss / TEMPERATURE).mean())

    state = jnp.zeros((), case.dtype), jnp.zeros(case.d, case.dtype)
    return (
        state,
        update_state,
        lambda state, x: TEMPERATURE / state[0] * state[1],
        compute_objective,
    )


def build_portfolio(case, data):
    (returns,) = data
    is_semideviation = case.objective == "semideviation"

    def compute_terms(deviation):
        if is_semideviation:
            return jnp.minimum(deviation, 0) ** 2, 2 * jnp.minimum(deviation, 0)
        return RISK_AVERSION * deviation**2, 2 * RISK_AVERSION * deviation

    def update_state(state, new_x, old_x, index, one_minus_beta):
        old_mu, v_mean, risk, derivative, v_risk = state
        row_mean = take_rows(returns, index[0]).mean(0)
        mu = row_mean @ (new_x - one_minus_beta * old_x) + one_minus_beta * old_mu
        v_mean = one_minus_beta * v_mean + (1 - one_minus_beta) * row_mean
        rows = take_rows(returns, index[1])
        value, new_derivative = compute_terms(rows @ new_x - mu)
        old_value, old_derivative = compute_terms(rows @ old_x - old_mu)
        if is_semideviation:
            value, error = value.mean(), risk - old_value.mean()
            one_minus_beta = (value + one_minus_beta * error >= 0).astype(
                mu.dtype
            ) * one_minus_beta  # Reset below 0.
            risk = value + one_minus_beta * error
        weights = (new_derivative - one_minus_beta * old_derivative) / case.batch
        return (
            mu,
            v_mean,
            risk,
            one_minus_beta * derivative + weights.sum(),
            one_minus_beta * v_risk + weights @ rows,
        )

    def compute_gradient(state, x):
        _, v_mean, risk, derivative, v_risk = state
        outer_derivative = jnp.where(risk > 0, 0.5 * lax.rsqrt(risk), 0) if is_semideviation else 1
        return outer_derivative * v_risk - (outer_derivative * derivative + 1) * v_mean

    def compute_objective(x):
        portfolio_returns = returns @ x
        risk = compute_terms(portfolio_returns - portfolio_returns.mean())[0].mean()
        return (jnp.sqrt(risk) if is_semideviation else risk) - portfolio_returns.mean()

    scalar, vector = jnp.zeros((), case.dtype), jnp.zeros(case.d, case.dtype)
    return (
        (scalar, vector, scalar, scalar, vector),
        update_state,
        compute_gradient,
        compute_objective,
    )


def build_chain(case, data):
    features, targets, noise = data

    def update_state(state, new_x, old_x, index, one_minus_beta):
        # The inner Jacobians are the identity, so each level tracks only its additive shift.
        shifts, old_total, v = state
        noise_means = take_rows(noise, jnp.arange(SHIFT_COUNT)[:, None], index[:SHIFT_COUNT]).mean(
            1
        )
        shifts = one_minus_beta * shifts + (1 - one_minus_beta) * noise_means
        total = shifts.sum(0)
        rows, y = take_rows(features, index[SHIFT_COUNT]), take_rows(targets, index[SHIFT_COUNT])
        weights = rows @ (new_x + total) - y - one_minus_beta * (rows @ (old_x + old_total) - y)
        return shifts, total, one_minus_beta * v + (weights / case.batch) @ rows

    def compute_objective(x):
        return ((features @ (x + noise.mean(1).sum(0)) - targets) ** 2).mean() / 2

    vector = jnp.zeros(case.d, case.dtype)
    state = jnp.zeros((SHIFT_COUNT, case.d), case.dtype), vector, vector
    return state, update_state, lambda state, x: state[2], compute_objective


def hash_row_indices(case, t):
    """Return the row indices of step `t` from a counter hash; faster than `jax.random`."""
    size = case.stream_count * case.batch
    bits = (t * size + jnp.arange(size, dtype=jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x21F0AAAD)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x735A2D97)
    rows = (bits.astype(jnp.uint64) * case.n) >> 32
    return rows.astype(jnp.int32).reshape(case.stream_count, case.batch)


def build_runners(case: Case, data: Data) -> list[Runner]:
    """Return two runners: one hashes row indices in the loop, one precomputes them with NumPy."""
    build_objective = {
        "logistic": build_logistic,
        "kl-robust": build_robust,
        "chain": build_chain,
    }.get(case.objective, build_portfolio)
    arrays = jax.device_put(data)

    @functools.partial(jax.jit, static_argnames="step_count")
    def run_scan(arrays, x, index_table, step_count):
        state, update_state, compute_gradient, compute_objective = build_objective(case, arrays)

        def get_batch_indices(t):
            return hash_row_indices(case, t) if index_table is None else take_rows(index_table, t)

        def take_step(carry, _):
            t, old_x, state = carry
            new_x = old_x - case.step * compute_gradient(state, old_x)
            new_x = project_simplex(new_x) if case.is_on_simplex else new_x
            return (
                t + 1,
                new_x,
                update_state(state, new_x, old_x, get_batch_indices(t), 1 - BETA),
            ), None

        initial_carry = (
            jnp.uint32(1),
            x,
            update_state(state, x, x, get_batch_indices(jnp.uint32(0)), 0.0),
        )
        (_, x, _), _ = lax.scan(take_step, initial_carry, length=step_count)
        return x, compute_objective(x)

    def run_steps(
        step_count: int, indices: np.ndarray | None, precomputes_indices: bool
    ) -> RunResult:
        index_table = None if indices is None else indices.swapaxes(0, 1)
        if index_table is None and precomputes_indices:
            shape = step_count + 1, case.stream_count, case.batch
            index_table = np.random.default_rng(0).integers(case.n, size=shape, dtype=np.int32)
        x, objective_value = run_scan(arrays, case.x0.astype(case.dtype), index_table, step_count)
        assert x.dtype == objective_value.dtype == case.dtype
        return np.asarray(x), float(objective_value)

    return [
        functools.partial(run_steps, precomputes_indices=precomputes_indices)
        for precomputes_indices in (False, True)
    ]
