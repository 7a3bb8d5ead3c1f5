"""The job of arrays.py in JAX, with the updates of a batch of examples summed in each step.

python batches.py binary|gaussian N STUDENTS ALPHA BATCH     prints: seconds mean_eps_g
JAX's compile time is excluded.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from arrays import LAM

inputs = sys.argv[1]
n, student_count, batch_size = (int(sys.argv[k]) for k in (2, 3, 5))
teacher = np.random.default_rng(0).standard_normal((student_count, n), np.float32)


def apply_step(student, key):
    """Return the weights after one batch, in the form that jax.lax.scan requires."""
    input_key, noise_key = jax.random.split(key)
    if inputs == "gaussian":
        xi = jax.random.normal(input_key, (student_count, batch_size, n))
    else:
        packed = jax.random.bits(input_key, (student_count, batch_size, -(-n // 8)), jnp.uint8)
        xi = 1 - 2 * jnp.unpackbits(packed, 2, n).astype(jnp.float32)
    flipped = jax.random.uniform(noise_key, (student_count, batch_size)) < LAM
    label = jnp.sign(jnp.einsum("sbi,si->sb", xi, teacher)) * (1 - 2 * flipped)
    width = jnp.sqrt(1 - jnp.einsum("si,si->s", student, student) / n)[:, None]
    t = jnp.einsum("sbi,si->sb", xi, student) * label / n**0.5 / width
    f = (1 - 2 * LAM) * width * jax.scipy.stats.norm.pdf(t) / (LAM + (1 - 2 * LAM) * jax.scipy.special.ndtr(t))
    return student + jnp.einsum("sb,sbi->si", f * label / n**0.5, xi), None


keys = jax.random.split(jax.random.key(1), round(float(sys.argv[4]) * n / batch_size))
train = jax.jit(lambda keys: jax.lax.scan(apply_step, jnp.zeros_like(teacher), keys)[0])
compiled = train.lower(keys).compile()
start_time = time.perf_counter()
student = np.asarray(compiled(keys))
seconds = time.perf_counter() - start_time
r = (student * teacher).sum(1) / np.linalg.norm(student, axis=1) / np.linalg.norm(teacher, axis=1)
print(f"{seconds:.6f} {np.mean(np.arccos(r)) / np.pi:.6f}")
