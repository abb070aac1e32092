"""Every way to run a layer gives the reference's results."""

import collections
import itertools

import numpy as np
import pytest

from jaxdense._kernels.fused import plans, tiles

from .support import (
    A100,
    H100,
    LOSSES,
    NORMS,
    RTX_5090,
    SMOOTH,
    TYPES,
    Case,
    check_forward,
    check_step,
    force,
)

pytestmark = pytest.mark.usefixtures("layer_by_layer")

COUPLINGS = {None: "none", "rms": "rows", "layer": "rows", "batch": "columns"}
# A tile's rows and columns, and the splits of the depth. With none, one kernel does everything.
ROUTES = [
    (16, 32, 0),
    (48, 64, 0),
    (96, 128, 0),
    (64, 64, 0),
    (32, 32, 3),
    (80, 64, 2),
    (32, 128, 1),
    None,
]


def forced_cases():
    """Each route runs with every type and every norm, and without a GPU with one of each."""
    for (i, route), dtype, norm in itertools.product(enumerate(ROUTES), TYPES, NORMS):
        is_chosen = (dtype, norm) == (TYPES[i % 3], NORMS[(i + 3) % 4])
        if not is_chosen and (i + TYPES.index(dtype) + NORMS.index(norm)) % 2:
            continue
        mark = pytest.mark.extended if is_chosen else pytest.mark.hardware
        yield pytest.param(route, dtype, norm, marks=mark, id=f"{route}-{dtype}-{norm}")


@pytest.mark.parametrize(("route", "dtype", "norm"), list(forced_cases()))
def test_each_route(monkeypatch, route, dtype, norm):
    number = ROUTES.index(route) + TYPES.index(dtype) + NORMS.index(norm)
    # Ragged in every direction, and with rows of weights that start on 16, 4 and 8 bytes.
    sizes, activations = (164, 140, 131, 10), ("relu", SMOOTH[number % 5])
    taken = force(monkeypatch, route)
    check_step(Case((route or [16])[0] + 5, sizes, dtype, norm, LOSSES[number % 3], activations))
    assert taken


@pytest.mark.parametrize(
    ("dtype", "tile", "splits"),
    [
        pytest.param(
            dtype, tile, splits, marks=pytest.mark.extended if i == j else pytest.mark.hardware
        )
        for i, dtype in enumerate(TYPES)
        for j, (tile, splits) in enumerate(
            [((128, 128), 2), ((64, 64), 40), ((128, 128), 0), ((64, 64), 0)]
        )
    ],
)
def test_each_way_to_the_weights_gradients(monkeypatch, dtype, tile, splits):
    def choose(device, batch, shapes, itemsize, *_):
        return plans.gradient_plan(device, (False, True, False), batch, itemsize, tile, splits, 1)

    monkeypatch.setattr(plans, "plan_gradients", choose)
    kernels = check_step(Case(150, (133, 140, 21, 10), dtype))
    assert kernels.count("weight_gradients") == (splits > 0)


@pytest.mark.parametrize(
    ("whole_rows", "dtype", "norm"),
    [
        pytest.param(
            whole_rows,
            dtype,
            norm,
            marks=()
            if (whole_rows, i, j) == (True, 2, 2)
            else pytest.mark.extended
            if i == j % 3
            else pytest.mark.hardware,
        )
        for whole_rows in (True, False)
        for (i, dtype), (j, norm) in itertools.product(enumerate(TYPES), enumerate(NORMS))
    ],
)
def test_both_ways_of_inference(monkeypatch, whole_rows, dtype, norm):
    monkeypatch.setattr(plans, "takes_whole_rows", lambda *_: whole_rows)
    kernels = check_forward(Case(3, (601, 300, 64, 5), dtype, norm))
    assert (set(kernels) == {"whole_rows"}) == whole_rows


@pytest.mark.extended
@pytest.mark.parametrize(("norm", "launches"), [("layer", 3), (None, 2)])
def test_a_few_rows_through_slices_of_large_layers(monkeypatch, norm, launches):
    monkeypatch.setattr(plans, "takes_whole_rows", lambda *_: True)
    monkeypatch.setattr(plans, "slices_of_rows", lambda *_: [40, 16, 30, 8])
    case = Case(2, (33, 40, 70, 30, 21), norm=norm, output=(("norm", norm),))
    assert check_forward(case) == ["whole_rows"] * launches


@pytest.mark.parametrize("device", [H100, A100, RTX_5090])
def test_every_candidate_fits_its_device_and_covers_the_padding(device):
    rng = np.random.default_rng(0)
    for _ in range(150):
        rows, columns, depth = np.exp(rng.uniform(0, np.log(30000), 3)).astype(int).tolist()
        coupling, itemsize = str(rng.choice(["none", "rows", "columns"])), int(rng.choice([2, 4]))
        problem = tiles.Problem(rows, columns, depth, itemsize, coupling, 1, rng.random() < 0.5)
        for kernel in filter(None, itertools.chain(*plans.layer_candidates(device, problem))):
            launch, cover = kernel.launch, kernel.cover
            assert kernel.across * cover.columns >= tiles.pitch_of(columns)
            assert kernel.down * cover.rows * cover.repeats >= rows
            assert launch.shared_bytes <= device.shared_bytes
            assert launch.cluster <= len(device.clusters)
            assert launch.threads % max(32, cover.threads_across) == 0
            assert cover.rows * cover.threads_across % 32 == 0


@pytest.mark.parametrize("norm", [pytest.param(norm, marks=pytest.mark.hardware) for norm in NORMS])
def test_passes_over_a_few_columns(monkeypatch, norm):
    force(monkeypatch, None)
    check_step(Case(20000, (6, 4, 12, 3), norm=norm, activations=("tanh", "tanh")))


def drawn_cases(count, largest):
    rng = np.random.default_rng(0)

    def size(low, high):
        drawn = round(np.exp(rng.uniform(np.log(low), np.log(high))))
        return drawn if rng.random() < 0.5 else -(-drawn // 8) * 8

    for i in range(count):
        sizes = tuple(size(12, largest) for _ in range(rng.integers(2, 5)))
        activations = str(rng.choice(["relu", "leaky_relu", *SMOOTH])), str(rng.choice(SMOOTH))
        yield Case(
            size(8, 4 * largest),
            sizes,
            TYPES[i % 3],
            NORMS[i % 4],
            str(rng.choice(LOSSES)),
            activations,
            0.25 * (i % 5 < 2),
        )


@pytest.mark.extended
@pytest.mark.parametrize("case", list(drawn_cases(4, 100)))
@pytest.mark.sampled(2, "hardware")
def test_small_shapes_on_their_own_plans(case):
    check_step(case)
    check_forward(case)


LARGE = [
    *drawn_cases(24, 2000),
    Case(4096, (128, 512, 512, 10), "bfloat16"),
    Case(2048, (1024, 4096, 2048, 1000), "bfloat16", "rms", "mse"),
    Case(3000, (2000, 2044, 10), "float16"),
    Case(200, (784, 2048, 2048, 10)),
    Case(70000, (32, 64, 64, 4), "float16", None, "mse"),
    Case(100, (3000, 500, 100, 3), norm=None),
    Case(200, (100, 1000, 100, 500, 7)),
    Case(2048, (2048, 1024, 2048, 8), "float16", None, "mse"),
    Case(2048, (2048, 1024, 8), "bfloat16", "batch"),
    Case(9000, (40, 300, 100, 3), norm="batch"),
]


@pytest.mark.hardware
@pytest.mark.parametrize("case", LARGE)
def test_large_shapes_on_their_own_plans(case):
    check_step(case)
    check_forward(case)


def test_the_large_shapes_reach_every_plan_of_an_h100():
    reached = collections.defaultdict(set)
    for case in LARGE:
        itemsize, shapes = 4 if case.dtype == "float32" else 2, list(itertools.pairwise(case.sizes))
        for depth, columns in shapes[:-1]:
            problem = tiles.Problem(case.rows, columns, depth, itemsize, COUPLINGS[case.norm], 1)
            product, finish = plans.plan_layer(H100, problem)
            route = "xla" if not product else "split" if finish else "fused"
            reached["routes"].add((route, problem.coupling))
            if product:
                reached["tiles"].add((product.tiling.columns, product.tiling.warpgroups))
                reached["copies"].add((product.tiling.engine, product.tiling.warpgroups))
        gradients = plans.plan_gradients(H100, case.rows, shapes, itemsize, 1, False)
        ours = "stored" if gradients.is_stored else gradients.tiling.rows
        reached["gradients"] |= {"xla" if by else ours for by in gradients.by_xla}
    assert reached["routes"] == set(
        itertools.product(["fused", "split", "xla"], COUPLINGS.values())
    )
    assert reached["tiles"] == {(32, False), *itertools.product([64, 128], [False, True])}
    assert reached["copies"] == set(itertools.product([False, True], repeat=2))
    assert reached["gradients"] == {"xla", "stored", 32, 64, 256}
