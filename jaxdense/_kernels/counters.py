"""A step's count and its key. As XLA's code, they would be most of a CPU's compilation."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from .._primitive import Arrays, CpuOp, Spec

# The count of steps circles through its last values, so that it stays large and masks still change.
LAST_STEP, STEP_AFTER_LAST = 2**31 - 1, 2**31 - 2**24


@dataclasses.dataclass(frozen=True)
class Count(CpuOp):
    """One more step, and one more skipped unless it was `finite`."""

    target = "count"

    def results(self, step: Spec, **_: Spec) -> Arrays:
        return {"new_step": step, "new_skipped": step}

    def reference(self, step: Array, skipped: Array, finite: Array) -> Arrays:
        last = jnp.where(step == LAST_STEP, STEP_AFTER_LAST - 1, step)
        return {
            "new_step": last + 1,
            "new_skipped": jnp.minimum(skipped, last) + (~finite).astype(step.dtype),
        }


@dataclasses.dataclass(frozen=True)
class FoldIn(CpuOp):
    """``jax.random.fold_in`` on the words of JAX's default kind of key."""

    target = "fold_in"
    impl = "threefry2x32"

    def results(self, seed: Spec, step: Spec) -> Arrays:
        return {"folded": seed}

    def reference(self, seed: Array, step: Array) -> Arrays:
        key = jax.random.wrap_key_data(seed, impl=self.impl)
        return {"folded": jax.random.key_data(jax.random.fold_in(key, step))}
