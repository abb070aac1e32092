import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd
from jaxdense._kernels.recurrence import GATES
from jaxdense._primitive import modules

from ..support import (
    KEY,
    assert_close,
    assert_kernels_agree,
    assert_kernels_give,
    assert_same,
    compiled_text,
    kernels_in,
    normal,
    optional,
    reference,
    require,
)


def create(cell="lstm", features=4, hidden=6, **options):
    return jd.RNN.create(KEY, cell, features, hidden, **options)


def with_gradients(**options):
    def total(net, x, initial=None):
        results = jd.rnn(net, x, initial=initial, **options)
        return sum(
            jnp.sin(leaf.astype(jnp.float32)).sum() for leaf in jax.tree.leaves(results)
        ), results

    return lambda *args: jax.grad(total, range(len(args)), has_aux=True)(*args)


@pytest.mark.parametrize("algorithm", ["standard", "persistent"])
@pytest.mark.parametrize("cell", GATES)
@pytest.mark.sampled(3, "extended")
def test_matches_pytorchs_packed_sequences(cell, algorithm):
    torch = optional("torch")
    torch.manual_seed(0)
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(cell, torch.nn.RNN)
    module = kind(
        5,
        20,
        2,
        batch_first=True,
        bidirectional=True,
        **({"nonlinearity": cell} if GATES[cell] == 1 else {}),
    )
    lengths = [2, 4, 1]
    arrays = [normal(3, 4, 5), *(normal(4, 3, 20, seed=i) for i in range(1 + (cell == "lstm")))]
    x, *states = tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    packing = torch.nn.utils.rnn
    y, final = module(
        packing.pack_padded_sequence(x, lengths, True, False),
        states if cell == "lstm" else states[0],
    )
    results = [packing.pad_packed_sequence(y, True)[0], *(final if cell == "lstm" else [final])]
    sum(result.sin().sum() for result in results).backward()
    dnet = jd.RNN.from_state_dict(cell, {name: p.grad for name, p in module.named_parameters()})
    expected = dnet, [t.grad.numpy() for t in tensors], [r.detach().numpy() for r in results]

    net = jd.RNN.from_state_dict(cell, module.state_dict())
    initial = tuple(arrays[1:]) if cell == "lstm" else arrays[1]
    assert_kernels_give(
        expected, with_gradients(lengths=lengths, algorithm=algorithm), net, arrays[0], initial
    )
    assert net.num_params == sum(p.numel() for p in module.parameters())
    assert_same(net.to_state_dict(), {name: t.numpy() for name, t in module.state_dict().items()})


def test_padding_never_leaks():
    net, x, lengths = create(bidirectional=True), normal(3, 3, 4), np.array([3, 1, 0])
    initial = normal(2, 3, 6), normal(2, 3, 6, seed=1)
    y, final = np.zeros((3, 3, 12)), np.array(initial)
    for row, length in enumerate(lengths[:2]):
        own = tuple(state[:, row : row + 1] for state in initial)
        y[row, :length], final[:, :, row : row + 1] = jd.rnn(
            net, x[row : row + 1, :length], initial=own
        )
    x[1, 1:] = x[2] = np.nan
    clamped = np.array([9, 1, -4])
    assert_kernels_give(
        (y, *final), lambda x, n: jd.rnn(net, x, initial=initial, lengths=n), x, clamped
    )
    gradients, _ = with_gradients(lengths=lengths)(net, x, initial)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize(("cell", "algorithm"), [("lstm", "standard"), ("gru", "persistent")])
@pytest.mark.sampled(2, "extended")
def test_resets_begin_new_sequences(cell, algorithm):
    net, x = create(cell, layers=2), normal(2, 5, 4)
    h = normal(2, 2, 6)
    initial = (h, -h) if cell == "lstm" else h
    resets = np.array([[0, 0, 1, 0, 0], [1, 0, 0, 0, 1]], bool)  # the last lies in the padding

    def whole(net, x, initial):
        return jd.rnn(net, x, initial=initial, lengths=[5, 3], resets=resets, algorithm=algorithm)

    def in_episodes(net, x, initial):
        begun, _ = jd.rnn(net, x[:1, :2], initial=jax.tree.map(lambda a: a[:, :1], initial))
        fresh, final = jd.rnn(net, jnp.stack([x[0, 2:], x[1, :3]]))
        rows = jnp.concatenate([begun[0], fresh[0]]), jnp.pad(fresh[1], ((0, 2), (0, 0)))
        return jnp.stack(rows), final

    def both_passes(run):
        def total(*args):
            results = run(*args)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

        return jax.grad(total, (0, 1, 2), has_aux=True)

    expected = reference(both_passes(in_episodes), net, x, initial)
    jax.tree.leaves(initial)[0][:, 1] = np.nan  # a reset leaves nothing of it
    assert_kernels_give(expected, both_passes(whole), net, x, initial)


def test_the_grus_second_bias():
    arrays = jax.tree.map(np.zeros_like, create("gru", 1, 1).to_state_dict())
    net = jd.RNN.from_state_dict("gru", arrays | {"bias_hh_l0": np.float32([0, 0, 1])})
    assert_kernels_give(
        np.full((1, 1, 1), 0.231059), lambda x: jd.rnn(net, x)[1], np.ones((1, 1, 1), np.float32)
    )


def test_skip_input_is_an_identity_for_every_gate():
    net, x = create("gru", 6, 6, skip_input=True, layers=2), normal(2, 3, 6)
    assert net.weights[0][0].w_ih is None
    assert_close(jd.rnn(net, x), jd.rnn(jd.RNN.from_state_dict("gru", net.to_state_dict()), x))
    assert_kernels_agree(with_gradients(), net, x)


def test_dropout_acts_between_layers_in_training():
    net, x = create("tanh", layers=2, dropout=0.5), normal(2, 3, 4)
    (y, final), (_, plain) = jd.rnn(net, x, training=True, key=KEY), jd.rnn(net, x)
    assert np.all(y != 0)
    assert_same(final[0], plain[0])
    assert not np.allclose(final[1], plain[1])
    assert_kernels_agree(with_gradients(training=True, key=KEY), net, x)


@pytest.mark.parametrize("shape", [(1, 3, 150), (70, 2, 72), (2, 0, 5)], ids=str)
def test_sizes_past_one_tile_and_no_time_at_all(shape):
    assert_kernels_agree(with_gradients(), create("gru", hidden=shape[2]), normal(*shape[:2], 4))


@pytest.mark.parametrize(
    ("backend", "cell", "dtype", "largest"),
    [
        ("native", "lstm", "float32", 512),
        ("cuda-emulated", "lstm", "float32", 64),
        ("cuda-emulated", "gru", "bfloat16", 624),
    ],
)
@pytest.mark.extended
@pytest.mark.usefixtures("on_cpu")
def test_persistent_at_its_largest_size_and_past_it(backend, cell, dtype, largest):
    require(backend == "native" or modules.load("_cuda_emulated"), "the emulator")
    run, x = with_gradients(algorithm="persistent"), normal(2, 2, 4)
    with jd.use_backend(backend):
        net = create(cell, hidden=largest, dtype=dtype)
        assert_close(jax.jit(run)(net, x), reference(run, net, x), dtype)
        with pytest.raises(ValueError, match=f"do not fit.*allows {largest}"):
            jax.jit(run).lower(create(cell, hidden=largest + 1, dtype=dtype), x)


def test_the_program_and_its_memory_do_not_outgrow_the_sequence():
    def compiled(function, time):
        return jax.jit(function).lower(create(hidden=32), normal(8, time, 4)).compile()

    short, long = (compiled(with_gradients(), time) for time in (100, 1000))
    assert (
        kernels_in(short.as_text()).count("recurrence")
        == kernels_in(long.as_text()).count("recurrence")
        == 1
    )
    assert (
        long.memory_analysis().temp_size_in_bytes < 11 * short.memory_analysis().temp_size_in_bytes
    )
    assert "8,100,160]" in short.as_text()  # the kept gates
    assert "8,100,160]" not in compiled_text(jd.rnn, create(hidden=32), normal(8, 100, 4))


def test_it_trains_with_decay_on_its_matrices_alone():
    net = create("gru", dtype=jnp.float16)
    state = jd.init_state(net, jd.SGD(1.0, weight_decay=0.5))
    (after,) = jd.update(state, jax.tree.map(jnp.zeros_like, net)).params.weights[0]
    (before,) = net.weights[0]
    assert_same(
        (after.w_hh, after.b_hh, state.loss_scale),
        (before.w_hh / 2, before.b_hh, np.float32(2**15)),
    )

    def step(state, x):
        return jd.train_step(
            state,
            x,
            x[:, 0, :1] * np.ones(6),
            loss="mse",
            apply=lambda p, x, k, t: (jd.rnn(p, x)[1][0], p),
        )

    assert_kernels_agree(step, jd.init_state(net.astype(jnp.float32), jd.SGD(0.5)), normal(5, 3, 4))
    assert repr(net) == "RNN('gru', 4 -> 6, dtype=float16, 216 parameters)"


def state_dict(without="", **extra):
    return {
        name: a for name, a in create(layers=2).to_state_dict().items() if name != without
    } | extra


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: create("elman"), "'lstm', 'gru'"),
        (lambda x: create(skip_input=True), "in_features == hidden_size"),
        (lambda x: jd.rnn(create(), x[0]), r"\[batch, time, 4\]"),
        (lambda x: jd.rnn(create(), x, initial=normal(1, 2, 6)), r"pair \(h, c\)"),
        (lambda x: jd.rnn(create("gru"), x, initial=normal(2, 6)), r"expected \(1, 2, 6\)"),
        (lambda x: jd.rnn(create(), x, lengths=[1, 4]), r"lengths\[1\] is 4, outside \[0, 3\]"),
        (lambda x: jd.rnn(create(), x, lengths=[1]), "lengths has shape"),
        (lambda x: jd.rnn(create(), x, resets=x[0] > 0), r"resets has shape.*\(2, 3\)"),
        (lambda x: jd.rnn(create(bidirectional=True), x, resets=x[..., 0] > 0), "bidirectional"),
        (lambda x: jd.rnn(create(layers=2, dropout=0.1), x, training=True), "key is None"),
        (lambda x: jd.RNN.from_state_dict("lstm", state_dict("bias_hh_l1")), "missing bias_hh_l1"),
        (
            lambda x: jd.RNN.from_state_dict("lstm", state_dict(weight_hr_l0=x)),
            "extra name weight_hr_l0 .* proj_size",
        ),
        (lambda x: jd.RNN.from_state_dict("gru", state_dict()), r"expected \(18, 4\) for a gru"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(2, 3, 4))
