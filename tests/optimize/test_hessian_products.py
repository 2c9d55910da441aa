"""The engine's matrix-free Hessian-vector products, through the gap that they verify."""

import numpy as np
import pytest
import storm_fast as sf
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

# More variables than a dense Hessian allows.
ROW_COUNT, DIMENSION = 60, 6600


def build_logistic(data, w):
    return sf.mean(sf.softplus(-data["y"] * (data["x"] @ w)))


def build_multinomial(data, w):
    logits = data["x"][: DIMENSION // 3] @ w.reshape(-1, 3)
    return sf.mean(sf.logsumexp(logits) - logits[data["label"]])


def build_group_offsets(data, w):
    return sf.mean(sf.softplus(-data["y"] * (data["x"] @ w + w[:3][data["label"]])))


def build_tilted(data, w):
    return sf.log(sf.mean(sf.exp(sf.softplus(-data["y"] * (data["x"] @ w)))))


def build_group_means(data, w):
    losses = sf.softplus(-data["y"] * (data["x"] @ w))
    return sf.logsumexp(sf.mean(losses, by=data["label"]))


def compute_newton_decrement(problem, x):
    """Return g' H⁻¹ g, with H from central differences of the gradient."""

    def multiply_hessian(direction):
        length = 1e-4 / (np.linalg.norm(direction) or 1)
        upper, lower = (problem.gradient(x + sign * length * direction) for sign in (1, -1))
        return (upper - lower) / (2 * length)

    gradient = problem.gradient(x)
    step, failure = cg(LinearOperator((x.size, x.size), multiply_hessian, dtype=float), gradient)
    assert not failure
    return gradient @ step


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "build_loss",
    [build_logistic, build_multinomial, build_group_offsets, build_tilted, build_group_means],
)
def test_gap_is_newton_decrement(build_loss, is_sparse):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(ROW_COUNT, DIMENSION)) * (rng.random((ROW_COUNT, DIMENSION)) < 0.03)
    data = sf.Dataset(
        x=sparse.csr_array(rows) if is_sparse else rows,
        y=rng.choice([-1.0, 1.0], ROW_COUNT),
        label=np.arange(ROW_COUNT) % 3,
        row_weights=rng.uniform(0.5, 1.5, ROW_COUNT),
    )
    w = sf.Variable(DIMENSION)
    # Unlike an L2 term, this penalty gives no duality gap.
    problem = sf.Problem(build_loss(data, w) + 0.1 * sf.sum(sf.expm1(w) - w))
    iterates = []
    result = sf.minimize(problem, tol=1e-3, callback=lambda it: iterates.append(it.x.copy()))
    assert result.success
    # The last iterate is the verified one. `result.x` may include a further Newton step, and the
    # gap includes a bound on the remainder of conjugate gradients.
    assert 0.99 < result.gap / compute_newton_decrement(problem, iterates[-1]) < 1.1
