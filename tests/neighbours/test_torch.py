"""`from_torch` gives PyTorch's outputs, or names the module that it cannot stand for."""

import jax
import numpy as np
import pytest

import jaxdense as jd

from ..support import assert_close, normal, optional

X = normal(7, 4)


def test_every_module_that_it_knows():
    torch = optional("torch")
    nn, _ = torch.nn, torch.manual_seed(0)
    followers = [
        [nn.LayerNorm(4), nn.GELU("tanh"), nn.Dropout(0.25)],
        [nn.BatchNorm1d(4, momentum=0.25), nn.Dropout(0.5), nn.LeakyReLU(0.2)],
        [nn.Identity(), nn.RMSNorm(4), nn.SiLU()],
        [nn.LayerNorm(4, 0.5, elementwise_affine=False), nn.Mish()],
        [nn.Tanh()],
        [nn.ReLU()],
        [nn.Sigmoid()],
        [nn.GELU()],
        [nn.Softplus()],
        [nn.ELU()],
    ]
    theirs = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 4, i != 2), *f) for i, f in enumerate(followers))
    )
    with torch.no_grad():
        for tensor in theirs.state_dict().values():
            if tensor.ndim:
                tensor += torch.rand(tensor.shape)
        blocks = jd.from_torch(theirs)
        expected = [theirs.eval()[:n](torch.tensor(X)).numpy() for n in range(1, 11)]
        theirs[0][0].bias += 1
    outputs = jax.jit(lambda blocks: [jd.forward(blocks[:n], X) for n in range(1, 11)])(blocks)
    assert_close(outputs, expected)
    assert (blocks[0].dropout, blocks[1].norm_momentum, blocks[2].b) == (0.25, 0.75, None)
    (small,) = jd.from_torch(nn.Linear(4, 3).bfloat16())
    assert (small.dtype.name, small.w.dtype, small.w.shape) == ("bfloat16", np.float32, (4, 3))


def test_norms_outside_a_block_are_layers_of_their_own():
    torch = optional("torch")
    nn, _ = torch.nn, torch.manual_seed(0)
    theirs = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 5), nn.ReLU(), nn.BatchNorm1d(5))
    with torch.no_grad():
        theirs[0].weight += torch.rand(4)
        theirs(torch.tensor(X))  # moves the running statistics
        expected = theirs.eval()(torch.tensor(X)).numpy()
    ours = jd.from_torch(theirs)
    assert list(map(type, ours)) == [jd.Norm, jd.DenseBlock, jd.Norm]
    assert_close(jd.forward(ours, X), expected)


def test_what_it_cannot_stand_for_is_refused_by_name():
    nn = optional("torch").nn
    first, hooked = nn.Linear(4, 4), nn.ReLU()
    hooked.register_forward_hook(lambda *_: 0)
    faults = {
        "Conv1d .* expected one of": [nn.Conv1d(1, 1, 1)],
        "Linear .* expected one of": [type("Linear", (nn.Linear,), {})(4, 4)],
        "ELU .* alpha=1": [nn.ELU(0.5)],
        "Softplus .* beta=1": [nn.Softplus(2)],
        "ReLU .* must follow a Linear": [nn.ReLU(), nn.LayerNorm(4), nn.ReLU()],
        r"RMSNorm .* normalises \(5,\)": [nn.ReLU(), nn.RMSNorm(5)],
        "Tanh .* follows the block's dropout": [nn.Dropout(), nn.Tanh()],
        r"LayerNorm .* normalises \(2, 4\)": [nn.LayerNorm((2, 4))],
        "BatchNorm1d .* momentum": [nn.BatchNorm1d(4, momentum=None)],
        "Linear .* shares its weights": [first],
        "Linear .* float64": [nn.Linear(4, 4).double()],
        "ReLU .* hooks": [hooked],
    }
    for cause, rest in faults.items():
        with pytest.raises(ValueError, match=rf"module\[{len(rest)}\] is a {cause}"):
            jd.from_torch(nn.Sequential(first, *rest))
    with pytest.raises(ValueError, match="must follow a Linear"):
        jd.from_torch(nn.Sequential(nn.Dropout(), first))
    with pytest.raises(TypeError, match="module is a dict"):
        jd.from_torch({})
