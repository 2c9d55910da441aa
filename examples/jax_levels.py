"""A robust fit of a differential equation, with derivatives from JAX. Needs `pip install jax`.

Each row is a damped pendulum's starting angle and its angle two seconds later. The model integrates
the equation of motion, which a formula cannot express concisely. The objective,
λ log mean(exp(loss / λ)), has two levels: the mean is a JAX function, and the logarithm is a
formula.
"""

import jax
import jax.numpy as jnp
import numpy as np
import storm_fast as sf

jax.config.update("jax_enable_x64", True)

TEMPERATURE, TRUE_PARAMETERS = 0.5, np.array([2.0, 0.3])


def simulate_final_angle(parameters, initial_angle):
    stiffness, damping = parameters

    def advance_state(_, state):
        angle, velocity = state
        velocity -= 0.05 * (stiffness * jnp.sin(angle) + damping * velocity)
        return angle + 0.05 * velocity, velocity

    initial_state = initial_angle, jnp.zeros_like(initial_angle)
    return jax.lax.fori_loop(0, 40, advance_state, initial_state)[0]


def compute_tilted_loss(parameters, batch):
    error = simulate_final_angle(parameters, batch["start"]) - batch["end"]
    return jnp.mean(jnp.exp(error**2 / TEMPERATURE))


rng = np.random.default_rng(0)
initial_angle = rng.uniform(-2.5, 2.5, 4096)
noise = rng.normal(0, 0.05, len(initial_angle))
final_angle = simulate_final_angle(TRUE_PARAMETERS, initial_angle) + noise
data = sf.Dataset(start=initial_angle, end=final_angle)

# For a value that is a vector, pass `jax.jit(f), jax.jit(jax.jacrev(f))` and its `shape`.
level = sf.Level(jax.jit(jax.value_and_grad(compute_tilted_loss)), data=data)
parameters = sf.Variable(2, sf.Box([1, 0], [3, 1]))
problem = sf.Problem(TEMPERATURE * sf.log(level(parameters)))
print(problem)
print(f"largest error of the Jacobian: {sf.check_gradient(problem):.1e}")

method = sf.SVMR(step=0.1, beta=0.1, batch=32)
for name, result in [
    ("default solver", sf.minimize(problem)),
    ("SVMR", sf.minimize(problem, method, steps=1000)),
]:
    estimate = result[parameters].round(3)
    print(f"{name}: {estimate} (true {TRUE_PARAMETERS}), objective {result.fun:.6f}")

print(sf.stability(problem, method, steps=200, rows=8, repeats=2))
