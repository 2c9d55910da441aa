"""The step benchmark's numba peer: one hand-fused loop per objective.

Every size and setting is a compile-time constant, and all arithmetic is in the data's dtype.
One read of a row is used for both points, and the two gradients share one update, since
v' = (1 - β) v + mean((g' - (1 - β) g) row), where g is the derivative of the row's loss. Step 0
initialises the estimators by the same update with β = 1.
"""

import numba
import numpy as np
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

# The compiled functions do not allocate, so reference counting is disabled.
jit = numba.njit(fastmath=True, error_model="numpy", _nrt=False, forceinline=True)
u64 = np.uint64


def build_runner(case: Case, data: Data) -> Runner:
    real = np.dtype(case.dtype).type
    n, d, batch, stream_count = case.n, case.d, case.batch, case.stream_count
    zero, one, two, row_weight = real(0), real(1), real(2), real(1 / batch)
    eta, momentum_decay = real(case.step), real(1 - BETA)
    ridge, risk_aversion, inverse_temperature = (
        real(RIDGE),
        real(RISK_AVERSION),
        real(1 / TEMPERATURE),
    )
    # Rows are processed in blocks that fit the L1 cache, so that their cache misses overlap.
    block_size = min(batch, 32, max(4, 2048 // d))
    assert batch == 1 or batch % block_size == block_size % 4 == 0

    @jit
    def get_loop_length(vector):
        # LLVM unrolls a constant-length loop instead of vectorising it, which suits only small d.
        return d if d <= 8 else len(vector)

    @jit
    def sample_row_index(index_table, stream, t, slot):
        if index_table.size:
            return u64(index_table[stream, t, slot])
        bits = u64((t * stream_count + stream) * batch + slot + 1) * u64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
        return ((bits >> u64(32)) * u64(n)) >> u64(32)

    @jit
    def dot(rows, i, w):
        total = zero
        for j in range(get_loop_length(w)):
            total += rows[i, j] * w[j]
        return total

    @jit
    def compute_dot_products(rows, row_indices, s, new_x, old_x, z):
        """Store in z the products of both points with 4 rows from slot s (1 row if batch is 1)."""
        if batch == 1:
            z[0, s], z[1, s] = dot(rows, row_indices[s], new_x), dot(rows, row_indices[s], old_x)
            return
        a, b, c, e = (
            rows[row_indices[s]],
            rows[row_indices[s + 1]],
            rows[row_indices[s + 2]],
            rows[row_indices[s + 3]],
        )
        a0 = a1 = b0 = b1 = c0 = c1 = e0 = e1 = zero
        for j in range(get_loop_length(new_x)):
            p, q = new_x[j], old_x[j]
            a0, b0, c0, e0 = a0 + a[j] * p, b0 + b[j] * p, c0 + c[j] * p, e0 + e[j] * p
            a1, b1, c1, e1 = a1 + a[j] * q, b1 + b[j] * q, c1 + c[j] * q, e1 + e[j] * q
        z[0, s], z[0, s + 1], z[0, s + 2], z[0, s + 3] = a0, b0, c0, e0
        z[1, s], z[1, s + 1], z[1, s + 2], z[1, s + 3] = a1, b1, c1, e1

    @jit
    def accumulate_rows(rows, row_indices, s, weights, v):
        """Add to v the weighted sum of 4 rows from slot s (1 row if batch is 1)."""
        a, wa = rows[row_indices[s]], weights[s]
        if batch == 1:
            for j in range(get_loop_length(v)):
                v[j] += wa * a[j]
            return
        b, c, e = rows[row_indices[s + 1]], rows[row_indices[s + 2]], rows[row_indices[s + 3]]
        wb, wc, we = weights[s + 1], weights[s + 2], weights[s + 3]
        for j in range(get_loop_length(v)):
            v[j] += wa * a[j] + wb * b[j] + wc * c[j] + we * e[j]

    def build_batch_update(compute_terms):
        """Return a function that updates v from one batch and returns the corrected batch means.

        `compute_terms(row @ w, target, center)` returns a row's value and derivative.
        """

        @jit
        def update_batch(
            rows, y, index_table, stream, t, one_minus_beta, new_x, old_x, centers, v, scratch
        ):
            row_indices, z = scratch
            for j in range(get_loop_length(v)):
                v[j] *= one_minus_beta
            value, derivative = zero, zero
            for block_start in range(0, batch, block_size):
                for s in range(block_size):
                    i = row_indices[s] = sample_row_index(index_table, stream, t, block_start + s)
                    if y is not None:
                        z[2, s] = y[i]
                for s in range(0, block_size, 4):
                    compute_dot_products(rows, row_indices, s, new_x, old_x, z)
                for s in range(block_size):
                    new_value, new_derivative = compute_terms(z[0, s], z[2, s], centers[0])
                    old_value, old_derivative = compute_terms(z[1, s], z[2, s], centers[1])
                    z[0, s] = (new_derivative - one_minus_beta * old_derivative) * row_weight
                    value += new_value - one_minus_beta * old_value
                    derivative += z[0, s]
                for s in range(0, block_size, 4):
                    accumulate_rows(rows, row_indices, s, z[0], v)
            return value * row_weight, derivative

        return update_batch

    @jit
    def softplus(z):
        return max(z, zero) + np.log(one + np.exp(-abs(z)))

    @jit
    def compute_logistic_terms(z, label, _):
        return zero, -label / (one + np.exp(label * z))

    @jit
    def compute_robust_terms(z, label, _):
        odds = np.exp(-label * z)
        tilted_loss = np.exp(inverse_temperature * np.log(one + odds))
        return tilted_loss, -label * inverse_temperature * tilted_loss * odds / (one + odds)

    @jit
    def compute_variance_terms(z, _, center):
        return risk_aversion * (z - center) * (z - center), two * risk_aversion * (z - center)

    @jit
    def compute_shortfall_terms(z, _, center):
        shortfall = max(center - z, zero)
        return shortfall * shortfall, -two * shortfall

    @jit
    def compute_square_terms(z, target, _):
        return zero, z - target

    update_logistic, update_robust = (
        build_batch_update(compute_logistic_terms),
        build_batch_update(compute_robust_terms),
    )
    update_least_squares = build_batch_update(compute_square_terms)
    is_semideviation = case.objective == "semideviation"
    compute_risk_terms = compute_shortfall_terms if is_semideviation else compute_variance_terms
    update_risk = build_batch_update(compute_risk_terms)

    @jit
    def compute_row_mean(rows, index_table, stream, t, out, scratch):
        row_indices, z = scratch
        for j in range(get_loop_length(out)):
            out[j] = zero
        for block_start in range(0, batch, block_size):
            for s in range(block_size):
                row_indices[s], z[0, s] = (
                    sample_row_index(index_table, stream, t, block_start + s),
                    row_weight,
                )
            for s in range(0, block_size, 4):
                accumulate_rows(rows, row_indices, s, z[0], out)

    @jit
    def project_simplex(x):
        """Project onto the simplex by Newton's method on the threshold, with no sort."""
        threshold, previous_count = zero, -one
        for _ in range(d + 1):
            total, active_count = zero, zero
            for j in range(get_loop_length(x)):
                is_active = one if x[j] > threshold else zero
                total += is_active * x[j]
                active_count += is_active
            if active_count == previous_count:
                break
            threshold, previous_count = (total - one) / active_count, active_count
        for j in range(get_loop_length(x)):
            x[j] = max(x[j] - threshold, zero)

    @jit
    def run_logistic(data, index_table, step_count, x, workspace, scratch):
        rows, y = data
        old_x, v = workspace[0], workspace[1]
        one_minus_beta = zero
        for t in range(step_count + 1):
            # The ridge gradient is deterministic, so it is added here and not tracked in v.
            for j in range(get_loop_length(x)):
                old_x[j] = x[j]
                x[j] -= eta * (v[j] + ridge * x[j]) if t else zero
            update_logistic(
                rows, y, index_table, 0, t, one_minus_beta, x, old_x, (zero, zero), v, scratch
            )
            one_minus_beta = momentum_decay
        loss, squared_norm = 0.0, zero
        for i in range(n):
            loss += softplus(-y[i] * dot(rows, i, x))
        for j in range(get_loop_length(x)):
            squared_norm += x[j] * x[j]
        return loss / n + RIDGE / 2 * squared_norm

    @jit
    def run_robust(data, index_table, step_count, x, workspace, scratch):
        rows, y = data
        old_x, v = workspace[0], workspace[1]
        one_minus_beta, u, centers = zero, one, (zero, zero)
        for t in range(step_count + 1):
            step_size = eta / (inverse_temperature * u)
            for j in range(get_loop_length(x)):
                old_x[j] = x[j]
                x[j] -= step_size * v[j]
            u = (
                one_minus_beta * u
                + update_robust(
                    rows, y, index_table, 0, t, one_minus_beta, x, old_x, centers, v, scratch
                )[0]
            )
            if u <= zero:
                u = update_robust(rows, y, index_table, 0, t, zero, x, old_x, centers, v, scratch)[
                    0
                ]
            one_minus_beta = momentum_decay
        total = 0.0
        for i in range(n):
            total += np.exp(inverse_temperature * softplus(-y[i] * dot(rows, i, x)))
        return TEMPERATURE * np.log(total / n)

    @jit
    def run_portfolio(data, index_table, step_count, x, workspace, scratch):
        rows, portfolio_returns = data
        old_x, v_mean, v_risk, row_mean = workspace[0], workspace[1], workspace[2], workspace[3]
        one_minus_beta, mu, risk, derivative = zero, zero, zero, zero
        for t in range(step_count + 1):
            if t:
                outer_derivative = one
                if is_semideviation:
                    outer_derivative = one / (two * np.sqrt(risk)) if risk > zero else zero
                mean_derivative = -outer_derivative * derivative - one
                for j in range(get_loop_length(x)):
                    old_x[j] = x[j]
                    x[j] -= eta * (outer_derivative * v_risk[j] + mean_derivative * v_mean[j])
                project_simplex(x)
            compute_row_mean(rows, index_table, 0, t, row_mean, scratch)
            new_mu = one_minus_beta * mu
            for j in range(get_loop_length(x)):
                new_mu += row_mean[j] * (x[j] - one_minus_beta * old_x[j])
                v_mean[j] = one_minus_beta * v_mean[j] + (one - one_minus_beta) * row_mean[j]
            centers, mu = (new_mu, mu), new_mu
            means = update_risk(
                rows, None, index_table, 1, t, one_minus_beta, x, old_x, centers, v_risk, scratch
            )
            risk, derivative = (
                one_minus_beta * risk + means[0],
                one_minus_beta * derivative + means[1],
            )
            if is_semideviation and risk < zero:
                means = update_risk(
                    rows, None, index_table, 1, t, zero, x, old_x, centers, v_risk, scratch
                )
                risk, derivative = means[0], means[1]
            one_minus_beta = momentum_decay
        mean, total = 0.0, 0.0
        for i in range(n):
            portfolio_returns[i] = dot(rows, i, x)
            mean += portfolio_returns[i]
        mean /= n
        for i in range(n):
            total += compute_risk_terms(portfolio_returns[i], zero, real(mean))[0]
        return (np.sqrt(total / n) if is_semideviation else total / n) - mean

    @jit
    def run_chain(data, index_table, step_count, x, workspace, scratch):
        rows, y, noise = data
        new_x, old_x, v, row_mean, u = (
            workspace[0],
            workspace[1],
            workspace[2],
            workspace[3],
            workspace[4:],
        )
        one_minus_beta = zero
        for t in range(step_count + 1):
            for j in range(get_loop_length(x)):
                old_x[j] = x[j]
                x[j] -= eta * v[j]  # The nine inner Jacobians are the identity.
                new_x[j] = x[j]
            for k in range(SHIFT_COUNT):
                compute_row_mean(noise[k], index_table, k, t, row_mean, scratch)
                for j in range(get_loop_length(x)):
                    previous_estimate = u[k, j]
                    new_x[j] += (one - one_minus_beta) * row_mean[j] + one_minus_beta * (
                        previous_estimate - old_x[j]
                    )
                    u[k, j], old_x[j] = new_x[j], previous_estimate
            update_least_squares(
                rows,
                y,
                index_table,
                SHIFT_COUNT,
                t,
                one_minus_beta,
                new_x,
                old_x,
                (zero, zero),
                v,
                scratch,
            )
            one_minus_beta = momentum_decay
        for j in range(get_loop_length(x)):
            row_mean[j] = zero
        for k in range(SHIFT_COUNT):
            for i in range(n):
                for j in range(get_loop_length(x)):
                    row_mean[j] += noise[k, i, j]
        for j in range(get_loop_length(x)):
            new_x[j] = x[j] + row_mean[j] / real(n)
        total = 0.0
        for i in range(n):
            total += (dot(rows, i, new_x) - y[i]) ** 2
        return total / (2 * n)

    run_loop = {"logistic": run_logistic, "kl-robust": run_robust, "chain": run_chain}.get(
        case.objective, run_portfolio
    )

    def run_steps(step_count: int, indices: np.ndarray | None) -> RunResult:
        x = case.x0.astype(real)
        index_table = np.empty((0, 0, 0), np.int32) if indices is None else indices
        arrays = (*data, np.empty(n, real)) if case.is_on_simplex else data
        scratch = np.zeros(block_size, u64), np.zeros((3, block_size), real)
        objective_value = run_loop(
            arrays, index_table, step_count, x, np.zeros((4 + SHIFT_COUNT, d), real), scratch
        )
        return x, objective_value

    return run_steps
