"""distilgpt2 with its norms and MLPs on jd.ops gives the logits of plain JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxdense as jd

LAYERS, HEADS, EPS = 6, 12, 1e-5


@dataclasses.dataclass(frozen=True)
class Ops:
    add_layer_norm: Callable[..., Any]
    dense: Callable[..., Any]


def plain_add_layer_norm(x: Any, residual: Any, scale: Any, bias: Any) -> Any:
    total = x + residual
    return jax.nn.standardize(
        total, variance=total.var(-1, keepdims=True), epsilon=EPS
    ) * scale + bias, total


PLAIN = Ops(
    plain_add_layer_norm, lambda x, w, b, activation: getattr(jax.nn, activation)(x @ w + b)
)
FUSED = Ops(functools.partial(jd.ops.add_layer_norm, eps=EPS), jd.ops.dense)


def logits(ops: Ops, weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    def of(name: str) -> tuple[jax.Array, jax.Array]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def linear(x: jax.Array, name: str, activation: str = "identity") -> jax.Array:
        return ops.dense(x, *of(name), activation=activation)

    update, stream = weights["wte.weight"][tokens], weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{i}" for i in range(LAYERS)):
        x, stream = ops.add_layer_norm(update, stream, *of(f"{layer}.ln_1"))
        q, k, v = jnp.unstack(
            linear(x, f"{layer}.attn.c_attn").reshape(len(x), 3, HEADS, -1), axis=1
        )
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x, stream = ops.add_layer_norm(
            linear(attended, f"{layer}.attn.c_proj"), stream, *of(f"{layer}.ln_2")
        )
        update = linear(linear(x, f"{layer}.mlp.c_fc", "gelu"), f"{layer}.mlp.c_proj")
    return ops.add_layer_norm(update, stream, *of("ln_f"))[0] @ weights["wte.weight"].T


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    stored = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    tokens = np.tile(np.random.default_rng(0).integers(1000, 5000, 8), 4)
    plain, fused = (
        jax.jit(logits, static_argnums=0)(ops, weights, tokens) for ops in (PLAIN, FUSED)
    )
    error = jnp.abs(fused - plain).max() / jnp.abs(plain).max()
    copies = jnp.mean(fused[16:-1].argmax(-1) == tokens[17:])  # a working model continues a loop
    print(
        f"relative error {error:.2g}; it continues a repeated phrase at {copies:.0%} of its tokens"
    )
    raise SystemExit(0 if error < 1e-5 and copies > 0.8 else 1)


if __name__ == "__main__":
    main()
