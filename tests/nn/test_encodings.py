"""`HashGrid` and `Frequencies`, beside their definitions in NumPy."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdense as jd

from ..support import (
    KEY,
    assert_close,
    assert_kernels_give,
    assert_same,
    compiled_text,
    kernels_in,
    normal,
    on_every_kernel,
)

PRIMES = 1, 2654435761, 805459861, 3674653429


def by_definition(grid, x, dy):
    """The outputs and both gradients, point by point and with Python's integers."""
    table, axes, width = np.asarray(grid.table, np.float64), grid.dimensions, grid.features
    y, dtable, dx, first = np.zeros(dy.shape), np.zeros(table.shape), np.zeros(x.shape), 0
    for level in range(grid.levels):
        scale = float(np.float32(grid.base_resolution * grid.per_level_scale**level - 1))
        side, columns = math.ceil(scale) + 1, slice(level * width, (level + 1) * width)
        size = min(8 * math.ceil(side**axes / 8), 2**grid.log2_size)
        for row, corner in itertools.product(range(len(x)), np.ndindex((2,) * axes)):
            cell, f = np.divmod(scale * x[row].astype(np.float64) + 0.5, 1)
            is_smooth = grid.interpolation == "smoothstep"
            f, slopes = (f * f * (3 - 2 * f), 6 * f * (1 - f)) if is_smooth else (f, 1 + 0 * f)
            index = 0
            for d in range(axes):
                c = int(cell[d]) + corner[d]
                index = index + c * side**d if side**axes <= size else index ^ c * PRIMES[d]
            entry, shares = first + index % 2**32 % size, np.where(corner, f, 1 - f)
            y[row, columns] += shares.prod() * table[entry]
            dtable[entry] += shares.prod() * dy[row, columns]
            for d in range(axes):
                slope = (2 * corner[d] - 1) * scale * slopes[d] * np.delete(shares, d).prod()
                dx[row, d] += slope * table[entry] @ dy[row, columns]
        first += size
    assert first == len(table)
    return y, dtable, dx


def grid_of(dimensions, **options):
    grid = jd.HashGrid.create(KEY, dimensions, **options)
    return grid.replace(table=normal(*grid.table.shape))


def both_passes(layer, x, dy):
    y, pull_back = jax.vjp(jd.forward, layer, x)
    return y, pull_back(dy.astype(y.dtype))


@pytest.mark.parametrize(
    ("dimensions", "options"),
    [
        (3, {"levels": 5, "log2_size": 9, "base_resolution": 3, "per_level_scale": 1.38}),
        *(
            pytest.param(*each, marks=pytest.mark.extended)
            for each in [
                (1, {"levels": 3, "features": 1, "log2_size": 5}),
                (2, {"levels": 12, "features": 4, "log2_size": 12, "interpolation": "smoothstep"}),
                (4, {"levels": 2, "features": 3, "log2_size": 7, "base_resolution": 3}),
                (3, {"levels": 7, "log2_size": 18}),  # a GPU sums these levels in three turns
            ]
        ),
    ],
)
def test_a_hash_grid_inside_its_range_at_its_ends_and_outside(dimensions, options):
    grid, rng = grid_of(dimensions, **options), np.random.default_rng(0)
    ends = np.array([0, 1, -0.3, 1.7, -41.3, 1000.1])[:, None] * np.ones(dimensions)
    x = np.concatenate([rng.random((14, dimensions)), ends]).astype(np.float32)
    dy = normal(len(x), grid.out_features)
    assert_kernels_give(by_definition(grid, x, dy), both_passes, grid, x, dy)


def test_a_coordinate_that_is_not_finite_spoils_its_own_row():
    grid = grid_of(2, levels=3, log2_size=6, base_resolution=4)
    x = np.float32([[0.3, 0.6], [np.nan, 0.5], [0.5, np.inf], [1e30, -3e9]])
    dy = np.ones((4, 6), np.float32)
    for name, (y, (gradient, _)) in on_every_kernel(both_passes, grid, x, dy).items():
        assert_close(y[:1], by_definition(grid, x[:1], dy[:1])[0], label=name)
        assert np.isnan(y[1:3]).all()
        assert np.isnan(gradient.table).any()


@pytest.mark.extended
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_tables_gradient_repeats_and_has_its_digits_at_any_size(size):
    grid = grid_of(2, levels=2, log2_size=5, base_resolution=4)
    x, dy = np.random.default_rng(0).random((600, 2), np.float32), size * normal(600, 4)
    first, second = (on_every_kernel(both_passes, grid, x, dy) for _ in range(2))
    assert_same(first, second)
    for _, (gradient, _) in first.values():
        assert_close(gradient.table, by_definition(grid, x, dy)[1])


def test_frequencies_keep_their_digits_in_high_octaves():
    layer, x = jd.Frequencies.create(3, 20), normal(7, 3)
    dy, rates = normal(7, 3, 20, 2) / 2 ** np.arange(20)[:, None], np.pi * 2.0 ** np.arange(20)
    sines, cosines = (wave(x[..., None] * rates) for wave in (np.sin, np.cos))
    dx = ((dy[..., 0] * cosines - dy[..., 1] * sines) * rates).sum(-1)
    expected = np.stack([sines, cosines], -1).reshape(7, -1), dx
    assert_kernels_give(expected, both_passes, layer, x, dy.reshape(7, -1))


def test_coordinates_stay_wide_before_16_bit_layers():
    grid = grid_of(1, levels=1, base_resolution=4096, dtype=jnp.bfloat16)
    x = np.float32([[0.30001], [0.3002]])
    assert grid(x).dtype == jnp.bfloat16
    assert_close(grid(x), by_definition(grid, x, np.ones((2, 2)))[0], "bfloat16")


def test_a_table_trains_on_its_kernels_and_is_never_decayed():
    layers = grid_of(2, levels=2, log2_size=8), *jd.mlp(KEY, [4, 8, 1])
    state, x = jd.init_state(layers, jd.Adam(0.1, weight_decay=0.5)), np.float32([[0.2, 0.7]])
    step = jax.jit(lambda state: jd.train_step(state, x, x[:, :1], loss="mse")[0])
    moved = (step(state).params[0].table != layers[0].table).any(-1)
    assert moved.sum() == 2 * 4
    assert {"hash_grid", "hash_grid_backward"} <= set(kernels_in(compiled_text(step, state)))


def test_a_new_grid():
    grid = jd.HashGrid.create(KEY, 2, levels=3, log2_size=10)
    assert grid.table.shape == (256 + 1024 + 1024, 2)
    assert 0.9e-4 < np.abs(grid.table).max() <= 1e-4
    assert repr(grid) == "HashGrid(2 -> 6, levels=3, log2_size=10, dtype=float32, 4,608 parameters)"
    assert grid(np.zeros((0, 5, 2))).shape == (0, 5, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.HashGrid.create(KEY, 5), "dimensions is 5"),
        (lambda: jd.HashGrid.create(KEY, 2, levels=40), "level 26 would have"),
        (lambda: jd.HashGrid.create(KEY, 4, log2_size=30), "Lower levels or log2_size"),
        (lambda: jd.HashGrid.create(KEY, 2, interpolation="cubic"), "'linear', 'smoothstep'"),
        (lambda: jd.HashGrid.create(KEY, 2, per_level_scale=0.5), "per_level_scale is 0.5"),
        (lambda: grid_of(2, levels=1).replace(levels=2), r"table has shape \(256, 2\)"),
        (lambda: grid_of(2, levels=1)(np.ones((4, 3))), "x has 3 features"),
        (lambda: jd.Frequencies.create(2, 0), "count is 0"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
