"""A feed-forward block of SmolLM2, as a `Residual` of its own weights, gives PyTorch's output."""

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch.nn import functional

import jaxdense as jd

LAYER, EPS = 3, 1e-5


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    names = "post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    with safe_open(path, "pt") as file:
        scale, gate, up, down = (
            file.get_tensor(f"model.layers.{LAYER}.{name}.weight").float() for name in names
        )
        x = file.get_tensor("model.embed_tokens.weight")[1000:1064].float()

    h = functional.rms_norm(x, scale.shape, scale, EPS)
    theirs = (x + (functional.silu(h @ gate.T) * (h @ up.T)) @ down.T).numpy()

    hidden, width = gate.shape
    norm = jd.Norm.create(width, "rms", use_bias=False, eps=EPS)
    gated = jd.GatedBlock.create(jax.random.key(0), width, hidden)
    block = jd.Residual(
        [
            norm.replace(norm_w=scale.numpy()),
            gated.replace(w_gate=gate.T.numpy(), w_up=up.T.numpy()),
            jd.DenseBlock.from_arrays(down.T.numpy()),
        ]
    )
    error = np.abs(jax.jit(jd.forward)(block, x.numpy()) - theirs).max() / np.abs(theirs).max()
    print(f"{block}\nrelative error {error:.2g}")
    raise SystemExit(0 if error < 1e-5 else 1)


if __name__ == "__main__":
    main()
