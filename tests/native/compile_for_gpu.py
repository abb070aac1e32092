"""Compiles the benchmark's training steps for an absent A100, and reads the programs."""

import functools

import jax
import numpy as np
from jax.experimental import topologies

import jaxdense as jd
from benchmarks.with_jax import blocks_of
from benchmarks.workloads import WORKLOADS

from ..support import KEY, has_xla_product, kernels_in, moved_shapes

A100 = {
    "cuda_compute_capability": "{ major: 8 }",
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 163 << 10,
    "shared_memory_per_core": 164 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 40 << 20,
    "device_memory_size": 80 << 30,
    "memory_bandwidth": 2039 * 10**9,
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}


def program(function, *args, **options):
    fields = " ".join(f"{name}: {value}" for name, value in A100.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA"'
    config += " dnn_version_info { major: 9 minor: 12 }"
    (gpu,) = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology="1x1x1"
    ).devices
    there = jax.sharding.SingleDeviceSharding(gpu)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=there), args)
    return jax.jit(function, **options).lower(*shapes).compile().as_text()


def main():
    for workload in WORKLOADS:
        state = jd.init_state(blocks_of(workload, KEY), jd.Adam(1e-3), KEY)
        step = functools.partial(jd.train_step, loss=workload.loss)
        hlo = program(step, state, *workload.batch(), donate_argnums=0)
        products = [kernel for kernel in kernels_in(hlo) if kernel.startswith("product")]
        assert len(products) == 3 * len(state.params) - 1, workload
        assert not has_xla_product(hlo), workload
        matrices = {shape for block in state.params for shape in (block.w.shape, block.w.T.shape)}
        assert not {shape[-2:] for shape in moved_shapes(hlo)} & matrices, workload

    large = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    traced = jax.jit(functools.partial(jd.ops.dense, activation="gelu")).trace(large, large)
    hlo = traced.lower(lowering_platforms=("cuda",)).as_text("hlo")
    assert has_xla_product(hlo)
    assert kernels_in(hlo) == ["normalize"]


if __name__ == "__main__":
    main()
