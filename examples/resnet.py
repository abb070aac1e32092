"""A pretrained ResNet-18 on jd.ops gives the logits of torch.nn.functional."""

import itertools
from typing import Any

import jax
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from torch.nn import functional

import jaxdense as jd


class Jaxdense:
    """Channels last."""

    @staticmethod
    def conv_norm(x: Any, w: Any, norm: list[Any], stride: int) -> Any:
        x = jd.ops.conv(x, w.transpose(2, 3, 1, 0), strides=stride, padding=w.shape[-1] // 2)
        return jd.ops.batch_norm(x, *norm, training=False, eps=1e-5)[0]

    @staticmethod
    def relu(x: Any) -> Any:
        return jd.ops.activation(x, "relu")

    @staticmethod
    def pool(x: Any) -> Any:
        return jd.ops.max_pool(x, 3, strides=2, padding=1)

    @staticmethod
    def head(x: Any, w: Any, b: Any) -> Any:
        return jd.ops.dense(jd.ops.avg_pool(x, x.shape[1:3])[:, 0, 0], w.T, b)


class Torch:
    relu = staticmethod(functional.relu)

    @staticmethod
    def conv_norm(x: Any, w: Any, norm: list[Any], stride: int) -> Any:
        x = functional.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        return functional.batch_norm(x, *norm[2:], *norm[:2])

    @staticmethod
    def pool(x: Any) -> Any:
        return functional.max_pool2d(x, 3, 2, 1)

    @staticmethod
    def head(x: Any, w: Any, b: Any) -> Any:
        return functional.linear(x.mean((2, 3)), w, b)


def resnet18(ops: Any, weights: dict[str, Any], x: Any) -> Any:
    def unit(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        vectors = [
            weights[f"{norm}.{name}"] for name in ("weight", "bias", "running_mean", "running_var")
        ]
        return ops.conv_norm(x, weights[f"{conv}.weight"], vectors, stride)

    x = ops.pool(ops.relu(unit(x, "conv1", "bn1", 2)))
    for stage, index in itertools.product(range(1, 5), range(2)):
        block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
        y = ops.relu(unit(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride > 1:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = ops.relu(x + unit(y, f"{block}.conv2", f"{block}.bn2"))
    return ops.head(x, weights["fc.weight"], weights["fc.bias"])


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    images = np.random.default_rng(0).standard_normal((2, 224, 224, 3), np.float32)
    ours = jax.jit(resnet18, static_argnums=0)(Jaxdense, weights, images)
    tensors = {name: torch.tensor(array) for name, array in weights.items()}
    theirs = resnet18(Torch, tensors, torch.tensor(images).permute(0, 3, 1, 2)).numpy()
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"relative error {error:.2g}")
    raise SystemExit(0 if error < 1e-5 else 1)


if __name__ == "__main__":
    main()
