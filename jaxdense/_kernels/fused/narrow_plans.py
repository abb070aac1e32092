"""How ``ffi/fused/narrow.h`` shares out a network. `NarrowSpec` in ``spec.h`` has the terms."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from .call import Launch
from .gpu import Gpu
from .plans import MAX_EXTENT, room
from .tiles import WARP, ceil_div, shared_layout

SIDE = 16  # of a square
WARPGROUP = 4  # warps, whose product has as many squares each way at most
MAX_WIDTH = 256  # a wider layer's sums would not fit a warp's registers
_MAX_RECTANGLES = 96
_REGISTERS, _MAX_REGISTERS = 1 << 16, 255  # of a multiprocessor, and of a thread

# A block's warps, and how many such blocks share a multiprocessor. More than eight warps leave
# each too few registers for the way back.
_BLOCKS = (4, 1), (4, 2), (4, 3), (4, 4), (8, 1), (8, 2), (8, 3)
_FORWARD_BLOCKS = *_BLOCKS, (12, 1), (16, 1)

# In microseconds: a least-squares fit to the relative errors of whole steps and forward passes.
_COSTS = {
    "launch": 1.3,
    "staged": 0.011,
    "products": 0.0041,
    "products of a warpgroup": 0.0013,
    "finishing in a warpgroup": 0.00038,
    "finishing in turn": 0.014,
    "finishing": 0.0044,
    "gradients in turn": 0.003,
    "gradients": 0.00061,
    "fetched at first": 0.02,
    "loaded in turn": 0.11,
    "fetched": 0.014,
    "stored": 0.032,
    "parts": 0.13,
    "launches of the update": 5.6,
    "stepped": 0.16,
    "spilled": 0.0063,
}


class NarrowLayer(NamedTuple):
    depth: int
    columns: int
    vectors: tuple[str, ...]
    effort: int  # what finishing a sum takes, where a ReLU takes 1
    gates: bool = False
    carried: int = 0  # columns of open residuals and of a gate's side, which stay in registers

    @property
    def squares(self) -> tuple[int, int]:
        return ceil_div(self.depth, SIDE), ceil_div(self.columns, SIDE)

    @property
    def waiting_registers(self) -> int:
        """What is carried, and roughly a norm's statistics and dropout's mask."""
        return self.carried // 2 + self.effort - 1


class NarrowProblem(NamedTuple):
    rows: int
    layers: tuple[NarrowLayer, ...]
    itemsize: int
    groups: int
    goes_back: bool
    may_step: bool = False  # if one block takes the whole batch
    clips: bool = False

    @property
    def squares(self) -> int:
        return sum(down * across for down, across in (layer.squares for layer in self.layers))


class Rectangle(NamedTuple):
    layer: int
    top: int
    left: int
    down: int
    across: int
    team: int = 0
    first_held: int = 0
    of_its_kind: int = 0

    @property
    def work(self) -> float:
        """For a strip of rows. Loading a factor takes about as long as half a product."""
        return self.down * self.across + (self.down + self.across) / 2


class Layout(NamedTuple):
    """Of shared memory."""

    places: list[dict[str, int]]
    strips_at: int
    sums_at: int
    strip_bytes: int


@functools.cache
def layout_of(p: NarrowProblem) -> Layout:
    places: list[dict[str, int]] = [{} for _ in p.layers]
    square_bytes = SIDE * SIDE * p.itemsize

    def lay_out(at: int, sizes: Iterator[tuple[int, str, int]]) -> int:
        for position, name, size in sizes:
            places[position][name], at = at, at + size
        return at

    shapes = [(position, *layer.squares) for position, layer in enumerate(p.layers)]
    vectors = [(i, name, across) for i, _, across in shapes for name in p.layers[i].vectors]
    strips_at = lay_out(0, ((i, "w", down * across * square_bytes) for i, down, across in shapes))
    strips_at = lay_out(strips_at, ((i, name, 4 * SIDE * across) for i, name, across in vectors))
    if not p.goes_back:
        return Layout(places, strips_at, 0, 0)
    # A side leaves no room for its input, and so finds it where its gate does.
    is_side = [layer.gates for layer in p.layers[1:]] + [False]
    sums_at = lay_out(
        0, ((i, "a", down * square_bytes * (not is_side[i])) for i, down, _ in shapes)
    )
    sums_at = lay_out(sums_at, ((i, "z", across * square_bytes) for i, _, across in shapes))
    summed = ["norm_w", "norm_b"] + ["bias"] * (p.itemsize == 4)
    sums = ((i, f"d{name}", 4 * WARP * n) for i, name, n in vectors if name in summed)
    return Layout(places, strips_at, sums_at, lay_out(sums_at, sums))


def _runs(length: int, most: int) -> list[tuple[int, int]]:
    """Starts and lengths of the fewest runs, as even as can be."""
    count = ceil_div(length, most)
    ends = [length * i // count for i in range(count + 1)]
    return [(start, end - start) for start, end in itertools.pairwise(ends)]


def _cut(squares: tuple[int, int], team: int, most: int) -> Iterator[list[tuple[int, ...]]]:
    """Ways to cover a gradient with (top, left, down, across), of at most so many squares."""
    if team == WARPGROUP:
        runs = _runs(squares[1], min(most, WARPGROUP))
        yield [(top, left, 1, n) for top in range(0, squares[0], team) for left, n in runs]
        return
    for height in range(1, most + 1):
        runs = _runs(squares[1], most // height)
        yield [(top, left, k, n) for top, k in _runs(squares[0], height) for left, n in runs]


def _dealt(p: NarrowProblem, warps: int, team: int, most: int) -> list[list[Rectangle]]:
    """Each team's rectangles. The least busy team gets the next."""
    rectangles = []
    for position, layer in enumerate(p.layers):
        cuts = _cut(layer.squares, team, most)
        rectangles += min(
            ([Rectangle(position, *each) for each in cut] for cut in cuts), key=_work_of
        )
    hands: list[list[Rectangle]] = [[] for _ in range(warps // team)]
    for rectangle in sorted(rectangles, key=lambda rectangle: -rectangle.work):
        min(hands, key=_work_of).append(rectangle)
    return hands


def _work_of(rectangles: list[Rectangle]) -> float:
    return sum(rectangle.work for rectangle in rectangles)


@functools.cache
def _hands(p: NarrowProblem, warps: int, team: int) -> list[list[Rectangle]]:
    deals = [_dealt(p, warps, team, most) for most in (8, 6, 4, 2, 1)] if p.goes_back else [[[]]]
    few = [hands for hands in deals if sum(map(len, hands)) <= _MAX_RECTANGLES]
    return min(few, key=lambda hands: max(map(_work_of, hands)), default=[])


@dataclasses.dataclass(frozen=True)
class NarrowPlan:
    problem: NarrowProblem
    warps: int
    team: int
    row_warps: int
    blocks: int
    blocks_at_once: int
    holds: bool

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.rows, SIDE * self.row_warps)

    @property
    def steps(self) -> bool:
        return self.problem.may_step and self.blocks == 1

    @functools.cached_property
    def rectangles(self) -> list[Rectangle]:
        kinds: dict[Any, list[Rectangle]] = {}
        for team, hand in enumerate(_hands(self.problem, self.warps, self.team)):
            first_held = 0
            for turn, each in enumerate(hand):
                depth, columns, *_ = self.problem.layers[each.layer]
                is_ragged = SIDE * (each.top + each.down * self.team) > depth  # it ends in padding
                kind = turn, first_held, each.down, each.across, columns, depth * is_ragged
                kinds.setdefault(kind, []).append(each._replace(team=team, first_held=first_held))
                first_held += each.down * each.across * self.holds
        return [
            each._replace(of_its_kind=0 if i else len(alike))
            for alike in kinds.values()
            for i, each in enumerate(alike)
        ]

    @property
    def held(self) -> int:
        return max((r.first_held + r.down * r.across for r in self.rectangles), default=0)

    @property
    def registers(self) -> int:
        """That a thread may have."""
        most = _REGISTERS // (WARP * self.warps * self.blocks_at_once)
        return min(most // 8 * 8, _MAX_REGISTERS)

    @property
    def holds_parameters(self) -> bool:
        """Each takes four registers, with its gradient and its moments."""
        threads, layers = WARP * self.warps, self.problem.layers
        weights = sum(4 * ceil_div(each.depth * each.columns, 4 * threads) for each in layers)
        vectors = sum(len(each.vectors) * ceil_div(each.columns, threads) for each in layers)
        return self.steps and 4 * (weights + vectors) + 32 <= self.registers

    @property
    def keeps_gradients(self) -> bool:
        """In shared memory, if they are stored only once and fit into what is free by then."""
        layout, layers = layout_of(self.problem), self.problem.layers
        quads = sum(
            ceil_div(each.depth * each.columns, 4) + len(each.vectors) * ceil_div(each.columns, 4)
            for each in layers
        )
        free = layout.strips_at + layout.sums_at * self.holds
        return self.steps and (self.holds or self.tiles == 1) and 16 * quads <= free

    @property
    def spare_registers(self) -> int:
        """Of a thread, roughly. A square takes 8 as sums, and 4 or 8 as a factor."""
        p = self.problem
        of_rows = max(
            8 * max(each.squares) + 2 * p.itemsize * min(each.squares) + each.waiting_registers
            for each in p.layers
        )
        of_gradients = 8 * self.held
        busiest = of_rows + of_gradients if self.holds else max(of_rows, of_gradients + 32)
        return self.registers - busiest - (48 if p.goes_back else 32)

    def _shared(self) -> tuple[dict[str, int], int]:
        layout = layout_of(self.problem)
        end = layout.strips_at + self.row_warps * layout.strip_bytes
        # A warpgroup reads four squares of a layer's input, even if there is only one and its dz.
        end += (self.team == WARPGROUP and self.problem.goes_back) * 2 * SIDE * SIDE * 2
        return shared_layout(0, end, 0, WARP * self.warps)

    @property
    def launch(self) -> Launch:
        return Launch(self.blocks, WARP * self.warps, self._shared()[1], self.blocks_at_once)

    def spec(self, **slots: Any) -> dict[str, Any]:
        narrow = {
            "rows": self.problem.rows,
            "row_warps": self.row_warps,
            "team": self.team,
            **layout_of(self.problem)._asdict(),
            "holds": self.holds,
            "held": self.held,
            "holds_parameters": self.holds_parameters,
            "keeps_gradients": self.keeps_gradients,
            "rectangle_count": len(self.rectangles),
            "rectangles": [rectangle._asdict() for rectangle in self.rectangles],
        }
        return self._shared()[0] | {"narrow": narrow | slots}


def terms(gpu: Gpu, plan: NarrowPlan) -> dict[str, float]:
    """What the busiest multiprocessor does: in one warp's "turn", or in one scheduler."""
    p, passes = plan.problem, 1 + plan.problem.goes_back
    blocks = ceil_div(p.groups * plan.blocks, gpu.multiprocessors)
    together = min(blocks, plan.blocks_at_once)
    waves = ceil_div(blocks, together)
    tiles = waves * ceil_div(plan.tiles, plan.blocks)
    strips = tiles * ceil_div(together * plan.row_warps, 4)
    products = passes * p.squares * p.itemsize
    is_lone = plan.team == 1
    finishing = passes * sum(layer.squares[1] * layer.effort for layer in p.layers) * 4
    works = list(map(_work_of, _hands(p, plan.warps, plan.team)))
    gradients = tiles * plan.row_warps * p.itemsize
    stores = 1 if plan.holds else 2 * tiles / waves - 1
    updates = p.goes_back and not plan.steps
    return {
        "launch": 1,
        "staged": blocks * p.squares,
        "products": strips * products * is_lone,
        "products of a warpgroup": strips * products * (not is_lone),
        # A warpgroup waits for its products, while a lone warp finishes sums beside them.
        "finishing in a warpgroup": strips * finishing * (not is_lone),
        "finishing in turn": tiles * finishing,
        "finishing": strips * finishing,
        "gradients in turn": gradients * max(works),
        "gradients": gradients * together * sum(works) * plan.team / 4,
        "fetched at first": finishing * p.goes_back,
        "loaded in turn": tiles * (p.layers[0].squares[0] + passes * p.layers[-1].squares[1]),
        # Code that has outgrown the instruction cache.
        "fetched": tiles * max(0, finishing - 800),
        "stored": blocks * p.squares * stores * p.goes_back,
        "parts": updates * (1 + p.clips) * p.groups * plan.blocks * p.squares / gpu.multiprocessors,
        "launches of the update": updates * (1 + p.clips),
        "stepped": plan.steps * blocks * p.squares,
        "spilled": strips * len(p.layers) * max(0, -plan.spare_registers),
    }


def microseconds(gpu: Gpu, plan: NarrowPlan) -> float:
    return sum(_COSTS[name] * count for name, count in terms(gpu, plan).items())


def _ways(gpu: Gpu, p: NarrowProblem, warps: int, team: int, at_once: int) -> Iterator[NarrowPlan]:
    for row_warps in range(team, min(warps, team * ceil_div(p.rows, SIDE * team)) + 1, team):
        tiles = ceil_div(p.rows, SIDE * row_warps)
        fewest = ceil_div(tiles, max(1, gpu.multiprocessors * at_once // p.groups))
        for rounds in sorted({fewest, tiles if p.may_step else fewest}):
            for holds in (False, True) if p.goes_back and rounds > 1 else (False,):
                yield NarrowPlan(p, warps, team, row_warps, ceil_div(tiles, rounds), at_once, holds)


def candidates(gpu: Gpu, p: NarrowProblem) -> Iterator[NarrowPlan]:
    if p.rows > MAX_EXTENT or any(max(layer[:2]) > MAX_WIDTH for layer in p.layers):
        return
    # TF32 stays with lone warps: a warpgroup cannot read it transposed.
    teams = (1, WARPGROUP) if gpu.warpgroups and p.itemsize == 2 else (1,)
    blocks = _BLOCKS if p.goes_back else _FORWARD_BLOCKS
    for team, (warps, at_once) in itertools.product(teams, blocks):
        # Where a thread has all the registers that it can have, a few spills are worth it.
        least = -64 if warps * at_once <= 8 else 0
        for plan in _ways(gpu, p, warps, team, at_once) if _hands(p, warps, team) else ():
            if plan.launch.shared_bytes <= room(gpu, at_once) and plan.spare_registers >= least:
                yield plan


@functools.cache
def plan_narrow(gpu: Gpu, problem: NarrowProblem) -> NarrowPlan | None:
    """None if the network does not fit on the chip."""
    return min(candidates(gpu, problem), key=functools.partial(microseconds, gpu), default=None)
