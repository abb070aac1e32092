import functools
import json
import os
import pickle
import signal
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdense as jd

from ..support import KEY, ROOT, assert_close, assert_same, normal, python

X, LABELS = normal(8, 4), np.arange(8) % 3
STEP = jax.jit(functools.partial(jd.train_step, x=X, targets=LABELS, loss="cross_entropy"))
KEPT = ROOT / "tests" / "checkpoint" / "files"


def model(**options):
    return jd.mlp(KEY, [4, 6, 3], **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def split(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def join(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def soklyn_tensors(dtype=np.float16, training=True):
    tensors = {}
    for n, shape in enumerate([(4, 6), (6, 3)], 1):
        for i, name in enumerate(["w", "b", "norm_w", "norm_b"]):
            value = normal(*(shape if name == "w" else shape[1:]), seed=4 * n + i)
            tensors[f"layer{n}.{name}"] = value.astype(dtype)
            if training:
                extras = {"master": np.atleast_2d(value), "dm": value / 10, "dv": value**2}
                tensors |= {f"layer{n}.{prefix}_{name}": array for prefix, array in extras.items()}
    return tensors


def soklyn_file(tensors):
    header, body = split(safetensors.numpy.save(tensors))
    return join({"__metadata__": [["epoch", "3"]]} | header, body)


LIKE = model(norm="layer", output={"norm": "layer"})


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        ("float32", jd.SGD(0.1, momentum=0.9)),
        ("float16", jd.Adam(0.01)),
        ("bfloat16", [None, jd.SGD(0.1)]),
        ("float64", jd.Adam(0.01)),
    ],
)
def test_training_resumes_bit_for_bit(path, dtype, optimizer, request):
    if dtype == "float64":
        request.getfixturevalue("x64")
    state = jd.init_state(
        model(norm="batch", dropout=0.2, dtype=dtype), optimizer, jax.random.key(5), clip_norm=0.7
    )
    state = STEP(STEP(state.replace(lr_scale=0.3))[0])[0]
    jd.save(path, state, metadata={"epoch": "2"})
    assert_same(STEP(jd.load_state(path, optimizer)), STEP(state))
    assert_same(jd.load(path), state.params)
    assert jd.read_metadata(path) == {"epoch": "2"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: model()[0],
        lambda: list(
            model(norm="rms", use_bias=False, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
        ),
        lambda: model(norm="batch", param_dtype=jnp.float16),
        lambda: jd.RNN.create(KEY, "gru", 3, 3, layers=2, skip_input=True, dtype=jnp.float16),
    ],
)
def test_models_need_no_like(path, make):
    jd.save(path, make())
    assert_same(jd.load(path), make())


def test_any_pytree_goes_by_key_path(path):
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    tree = {
        "transposed": normal(3, 5).T,
        "reversed": normal(6)[::-2],
        "sharded": jax.device_put(X, jax.NamedSharding(mesh, jax.P("data"))),
        "wide": np.arange(3) + 2**40,
        "layers": (model()[1], model()[1], None, 2.5),
        "key": jax.random.PRNGKey(3),
    }
    jd.save(path, tree | {"typed": KEY})
    loaded = jd.load(path, like=tree | {"typed": jax.random.key(9)})
    assert loaded.pop("typed") == KEY
    assert_same(loaded, tree)
    for like, cause in (
        (None, "Pass like"),
        (tree, "typed.*like lacks"),
        (tree | {"typed": X}, "has shape"),
    ):
        with pytest.raises(jd.CheckpointError, match=cause):
            jd.load(path, like=like)


def test_states_of_ones_own_models_and_of_ensembles(path):
    params = {"net": jd.RNN.create(KEY, "tanh", 2, 3), "gain": normal(3)}
    state = jd.update(
        jd.init_state(params, jd.Adam(0.1), jax.random.PRNGKey(1), loss_scale=8), params
    )
    jd.save(path, state)
    assert_same(jd.load_state(path, jd.Adam(0.1), like=params), state)
    ensemble = jax.vmap(lambda key: jd.init_state(jd.mlp(key, [2, 2]), jd.Adam(0.1), key))(
        jax.random.split(KEY)
    )
    jd.save(path, ensemble)
    assert_same(jd.load(path, like=ensemble), ensemble)


def test_a_state_inside_a_tree_is_named_by_role(path):
    state = jd.init_state(model()[1], jd.SGD(0.1, momentum=0.9))
    jd.save(path, {"run": state})
    roles = [
        "key",
        "step",
        "skipped",
        "loss_scale",
        "lr_scale",
        "good_steps",
        "plateau_best",
        "plateau_count",
        "plateau_subject",
    ]
    roles += [f"{part}.{leaf}" for part in ("params", "velocity") for leaf in "wb"]
    roles += [f"optimizer.{n}" for n in ("learning_rate", "momentum", "l1", "l2", "weight_decay")]
    assert set(safetensors.numpy.load_file(path)) == {f"params['run'].{role}" for role in roles}
    assert_same(jd.load(path, like=jax.eval_shape(lambda: {"run": state})), {"run": state})


def test_a_state_is_written_as_soklyn_reads_it(path):
    jd.save(
        path,
        STEP(
            jd.init_state(
                model(norm="batch", dtype=jnp.float16), jd.SGD(0.1, momentum=0.9), loss_scale=1
            )
        )[0],
    )
    tensors = safetensors.numpy.load_file(path)
    forms = [
        {name: (a.shape, a.dtype) for name, a in t.items() if name.startswith("layer")}
        for t in (tensors, soklyn_tensors())
    ]
    assert forms[0] == forms[1]
    assert tensors["block1.running_var"].dtype == np.float32
    assert tensors["layer2.norm_w"].tolist() == [1, 1, 1]
    assert tensors["layer1.dv_w"].any()
    assert not tensors["layer1.dm_w"].any()


def test_a_file_that_may_not_be_written_is_left_alone():
    with tempfile.TemporaryDirectory() as folder:
        jd.save(path := Path(folder, "model"), blocks := model())
        before, user = path.read_bytes(), os.geteuid()
        path.chmod(0o444), path.parent.chmod(0o777)
        os.seteuid(user or 65534)  # root may write anything
        try:
            with pytest.raises(PermissionError, match="model"):
                jd.save(path, blocks[0])
        finally:
            os.seteuid(user)
        assert path.read_bytes() == before


def test_a_loaded_state_can_be_donated(path):
    jd.save(path, state := STEP(jd.init_state(model(), jd.Adam(0.1)))[0])
    assert_same(jax.jit(STEP, donate_argnums=0)(jd.load_state(path, jd.Adam(0.1))), STEP(state))


def test_soklyns_files_open(path):
    tensors = soklyn_tensors()
    path.write_bytes(soklyn_file(tensors))
    with pytest.warns(UserWarning, match="soklyn sums .* multiplies jd.loss by 3"):
        state = jd.load_state(path, jd.Adam(0.1), like=LIKE, step=7)
    assert_same(
        (state.params[1].norm_b, state.step), (tensors["layer2.master_norm_b"][0], np.int32(7))
    )
    assert jd.read_metadata(path) == {"epoch": "3"}
    with pytest.warns(UserWarning, match="no step count"):
        jd.load_state(path, jd.Adam(0.1), like=LIKE)
    with pytest.warns(UserWarning, match="no running statistics"):
        jd.load(path, like=[block.replace(norm="batch") for block in LIKE])
    with pytest.raises(
        jd.CheckpointError, match=r"layer1\.norm_b holds trained values\. Pass like"
    ):
        jd.load(path)
    jd.save(path, state)
    assert_same(safetensors.numpy.load_file(path)["layer1.dm_w"], tensors["layer1.dm_w"])
    path.write_bytes(soklyn_file({name: a for name, a in tensors.items() if "norm" not in name}))
    with pytest.warns(UserWarning, match="plain linear"):
        assert [block.dtype for block in jd.load(path)] == [np.float16] * 2


def edited(drop=(), **changes):
    tensors = {name: a for name, a in soklyn_tensors().items() if not name.startswith(drop)}
    return safetensors.numpy.save(
        tensors | {name.replace("__", "."): a for name, a in changes.items()}
    )


def with_metadata(text):
    return safetensors.numpy.save(soklyn_tensors(), {"jaxdense": text})


BAD_FILES = {
    "empty": b"",
    "cut short, or not": edited()[:40],
    r"cut short: layer.* ends at": edited()[:-3],
    "cut short: ": soklyn_file(soklyn_tensors())[:-3],
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "pickle": pickle.dumps({"w": [1.0] * 9}),
    "zip": b"PK\x03\x04" + bytes(60),
    f"claims {2**62}": (2**62).to_bytes(8, "little") + b"{}",
    "not a JSON object": (200_000).to_bytes(8, "little") + b"[" * 200_000,
    "not of pairs": join({"__metadata__": [["a", 1]]}, b""),
    "not valid safetensors": join(
        {"layer1.w": {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 0]}}, b""
    ),
    "'layer01.w' is malformed": edited(layer01__w=X),
    "'layer99999999999999999999.w' is malformed": edited(layer99999999999999999999__w=X),
    "layer1.gamma has an unknown suffix": edited(layer1__gamma=X),
    "layer1.dm_b is float16": edited(layer1__dm_b=np.zeros(6, np.float16)),
    "layer1.master_b is float16": edited(layer1__master_b=np.zeros((1, 6), np.float16)),
    "layer1.w is int32": edited(layer1__w=np.zeros((4, 6), np.int32)),
    "no layers.*fc.bias, fc.weight": edited("layer", fc__weight=X, fc__bias=X),
    "another program's model": edited("layer", layer1__0__conv1__weight=X),
    "gap.*layer3 is missing": edited(layer999999999__w=X),
    "layer2.w is missing": edited("layer2.w"),
    "layer1.b is missing": edited("layer1.b"),
    "do not chain": edited(layer2__w=X),
    r"layer1.w has shape \(5, 6\), but like has \(4, 6\)": edited(layer1__w=normal(5, 6)),
    r"layer1.b has shape \(2,\)": edited(layer1__b=normal(2)),
    "layer2.dv_b is missing": edited("layer2.dv_b"),
    "format version 3.*Upgrade": with_metadata('{"version": 3}'),
    "damaged": with_metadata("{"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_names_its_fault(path, cause):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(jd.CheckpointError, match=rf"model\.safetensors: .*{cause}"):
        jd.load_state(path, jd.Adam(0.1), like=LIKE, step=1)


def test_another_optimizers_moments_are_refused(path):
    jd.save(path, jd.init_state(model(), jd.Adam(0.1)))
    with pytest.raises(jd.CheckpointError, match=r"params\[0\].w.*another optimiser: adam"):
        jd.load_state(path, jd.SGD(0.1, momentum=0.9))


JUNK = [None, True, -1, 0, 2, 2**70, 0.5, "", "float64", "x", [], [[]], {}, [2**40, 2**40]]


def spoiled(value, draw):
    """The same JSON with one part dropped or replaced."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(spoiled(json.loads(value), draw))
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 9)) == 9:
        return draw(st.sampled_from(JUNK))
    keys = (
        sorted(value) + ["__metadata__"] * 40 * ("__metadata__" in value)
        if isinstance(value, dict)
        else range(len(value))
    )
    key, value = draw(st.sampled_from(keys)), value.copy()
    if draw(st.integers(0, 9)) == 9:
        del value[key]
    else:
        value[key] = spoiled(value[key], draw)
    return value


@pytest.mark.parametrize("examples", [100, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["state", "rnn", "soklyn", "current"])
def test_a_mutated_file_loads_rightly_or_is_refused(path, kind, examples):
    jd.save(path, jd.load_state(KEPT / "v1-state.safetensors", jd.Adam(0.1)))
    original = (
        soklyn_file(soklyn_tensors())
        if kind == "soklyn"
        else (path if kind == "current" else KEPT / f"v1-{kind}.safetensors").read_bytes()
    )
    (header, body), like = split(original), LIKE if kind == "soklyn" else None
    tensor = "params.weights[0][0].w_ih" if kind == "rnn" else "layer1.master_w"

    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        at = data.draw(st.integers(0, len(original) - 1))
        changed = (
            original[:at]
            + data.draw(st.binary(max_size=2))
            + original[at + data.draw(st.sampled_from([1, 10**6])) :]
        )
        path.write_bytes(
            changed if data.draw(st.booleans()) else join(spoiled(header, data.draw), body)
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                loaded = jd.load_state(path, jd.Adam(0.1), like=like)
        except jd.CheckpointError:
            return
        now, contents = split(path.read_bytes())
        if tensor in now and now[tensor]["dtype"] == "F32":
            first = jax.tree.leaves(loaded.params)[0]
            assert np.asarray(first).tobytes() == contents[slice(*now[tensor]["data_offsets"])]

    check()


def test_saving_over_a_file_that_was_loaded(path):
    first, second = model(), model(init="zeros")
    jd.save(path, first)
    loaded = jd.load(path)
    jd.save(path, second)
    assert_same((loaded, jd.load(path)), (first, second))


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_a_failed_save_leaves_the_old_file_whole(path, action):
    jd.save(path, model())
    # The system kills the process, or refuses the write, in the middle of the file.
    program = f"""
import resource, signal, jaxdense, numpy
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
jaxdense.save({str(path)!r}, numpy.ones(1_000_000))
"""
    result = python("-c", program, check=False)
    assert result.returncode == (-signal.SIGXFSZ if action == "SIG_DFL" else 1)
    assert_same(jd.load(path), model())
    if action == "SIG_IGN":
        assert "OSError: cannot save" in result.stderr
        assert list(path.parent.iterdir()) == [path]


def test_a_link_and_the_files_permissions_are_kept(path):
    jd.save(path, model())
    path.chmod(0o640)
    path.with_name("latest").symlink_to(path)
    jd.save(path.with_name("latest"), model()[0])
    assert (type(jd.load(path)), path.stat().st_mode & 0o777) == (jd.DenseBlock, 0o640)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda path: jd.save(model(), path), TypeError, "path is a tuple"),
        (lambda path: jd.save(path, model(), metadata={"epoch": 3}), TypeError, "expected strings"),
        (lambda path: jd.save(path, model(), metadata={"jaxdense": ""}), ValueError, "reserved"),
        (lambda path: jd.save(path, {"name": "mine"}), TypeError, "cannot be saved"),
        (lambda path: jd.save(path / "inner", model()), FileNotFoundError, "folder"),
        (jd.load, FileNotFoundError, "model.safetensors"),
    ],
)
def test_mistakes(path, call, error, message):
    with pytest.raises(error, match=message):
        call(path)


def test_version_1_files_open_whole(path):
    """These files must never change: they stand for those that users have."""
    blocks, rnn = (jd.load(KEPT / f"v1-{kind}.safetensors") for kind in ("blocks", "rnn"))
    like = {"head": blocks[1], "gain": np.zeros(3, np.float32)}
    opened = {
        "blocks": blocks,
        "rnn": rnn,
        "state": jd.load_state(KEPT / "v1-state.safetensors", jd.Adam(0.01)),
        "tree": jd.load(KEPT / "v1-tree.safetensors", like=like),
        "tree-state": jd.load_state(
            KEPT / "v1-tree-state.safetensors", jd.SGD(0.1, momentum=0.9), like=like
        ),
    }
    ensemble = jax.vmap(lambda key: jd.init_state(model(), jd.Adam(0.1), key, clip_norm=1.0))
    blank = ensemble(jax.random.split(KEY))
    opened["ensemble"] = jd.load(KEPT / "v1-ensemble.safetensors", like=blank)
    assert opened["ensemble"].step.tolist() == [1, 1]
    for kind, tree in opened.items():
        jd.save(path, tree)
        new, old = (
            sorted(tensor["data"] for _, tensor in safetensors.deserialize(p.read_bytes()))
            for p in (path, KEPT / f"v1-{kind}.safetensors")
        )
        assert new == old or kind == "ensemble"  # whose tensors format 2 cuts up by role
    assert (blocks[0].norm, blocks[0].dropout, rnn.cell, opened["state"].step) == (
        "batch",
        0.25,
        "lstm",
        3,
    )
    assert_close(opened["tree"]["gain"], np.float32([1, 2, 3]), 0.0)
