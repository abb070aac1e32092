"""Forms gradients and steps parameters. `UpdateSpec` in ``ffi/fused/spec.h`` has the terms."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from ..._primitive import Arrays
from ..product import dot
from . import plans
from .call import Caller, Launch, Operand, Result, enumerator, type_code
from .passes import Passes
from .plans import THREADS
from .tiles import MAX_MEMBERS, WARP, ceil_div, shared_layout

# A block keeps the optimiser's constants where a layer's has its mail.
_OPTIMISER_BYTES = 64


@dataclasses.dataclass(frozen=True)
class Member:
    """One array that a step changes."""

    action: str
    source: Arrays  # "a" and "dz", or "parts"
    w: Any
    moments: Array | None = None
    momentum: float = 0.0

    @property
    def matrix(self) -> tuple[int, ...]:
        return (1, 1, *self.w.shape)[-2:]


def _blocks_of(specs: Sequence[Mapping[str, Any]]) -> int:
    return specs[-1]["first_block"] + specs[-1]["blocks"]


def _overwritten(array: Array | None) -> Operand | None:
    return None if array is None else Operand(array, is_overwritten=True)


@dataclasses.dataclass(frozen=True)
class Updater:
    """What the launches that end one step share."""

    call: Caller
    gradients: Passes
    shapes: Sequence[tuple[int, ...]]  # of the weight matrices. A layer without one has no depth
    clips: bool  # then a launch measures the gradients before the update's
    stores: bool = False  # then only `totals` is called

    @property
    def _factored(self) -> list[int]:
        return [i for i, layer in enumerate(self.gradients.layers) if "dz" in layer.of_w]

    @functools.cached_property
    def plan(self) -> plans.GradientPlan:
        x, call = self.gradients.x, self.call
        shapes = [self.shapes[i] for i in self._factored]
        return plans.plan_gradients(
            call.device.gpu, len(x), shapes, x.dtype.itemsize, call.groups, self.clips, self.stores
        )

    def weight_sources(self) -> list[Arrays]:
        """Where the update finds each weight matrix's gradient."""
        plan = self.plan
        sources = [layer.of_w for layer in self.gradients.layers]
        for i in itertools.compress(self._factored, plan.by_xla):
            rows, columns = self.shapes[i]
            gradient = dot(sources[i]["a"], sources[i]["dz"], ((0,), (0,)), False)
            sources[i] = {"parts": gradient[:rows, :columns]}
        if plan.is_stored:
            ours = [i for i in self._factored if "dz" in sources[i]]
            members = [Member("store", sources[i], Result(self.shapes[i])) for i in ours]
            specs = [
                spec | {"parts": Result((plan.tiling.splits, *member.w.shape))}
                for member, spec in zip(members, self._dealt(members), strict=True)
            ]
            stored = self._launch("weight_gradients", specs, {})
            for i, spec in zip(ours, specs, strict=True):
                sources[i] = {"parts": stored[spec["parts"]]}
        return sources

    def _dealt(self, members: Sequence[Member]) -> list[dict[str, Any]]:
        """Each member's spec, with its run of blocks."""
        tiling, specs, first_block = self.plan.tiling, [], 0
        for member in members:
            rows, columns = member.matrix
            if "dz" in member.source:
                blocks = tiling.tiles(rows, columns) * tiling.splits
                own: dict[str, Any] = {"a_is_raw": member.source["a"] is self.gradients.x}
                depth = tiling.stage_depth(itemsize := self.gradients.x.dtype.itemsize)
                own |= {n: tiling.factor(a, depth, itemsize) for n, a in member.source.items()}
            else:
                count = member.source["parts"].size // (rows * columns)
                # A thread adds about four parts, unless there are more than that for every warp.
                teams = min(THREADS // WARP, 1 << max(0, (count - 1).bit_length() - 2))
                runs = ceil_div(rows * columns, 4 * THREADS // teams)
                repeats = ceil_div(
                    runs * self.call.groups, 8 * self.call.device.gpu.multiprocessors
                )
                blocks = ceil_div(runs, min(repeats, runs))
                own = {"part_count": count, "teams": teams, "repeats": min(repeats, runs)}
            shape = {"rows": rows, "columns": columns, "first_block": first_block, "blocks": blocks}
            action = {"action": enumerator("Action", member.action), "momentum": member.momentum}
            specs.append(member.source | own | shape | action)
            first_block += blocks
        return specs

    def _launch(
        self, kernel: str, members: list[dict[str, Any]], options: Mapping[str, Any]
    ) -> dict[Any, Array]:
        plan, x = self.plan, self.gradients.x
        has_products = any("dz" in member for member in members)
        pipeline = plan.tiling.pipeline_bytes(len(x), x.dtype.itemsize, x.dtype.itemsize)
        # The teams add their parts through a quad for each thread.
        used = max(16 * THREADS, max(pipeline, plan.tiling.sums_bytes) * has_products)
        offsets, shared_bytes = shared_layout(0, used, _OPTIMISER_BYTES, THREADS)
        update = {"batch": len(x), "member_count": len(members), "members": members, **options}
        if self.gradients.launch:
            return self.gradients.launch(update)
        spec = {
            "type": type_code(x.dtype),
            "tiling": plan.tiling._asdict(),
            **offsets,
            "update": update,
        }
        blocks = _blocks_of(members)
        launch = Launch(blocks, THREADS, shared_bytes, plan.blocks_at_once if has_products else 4)
        return self.call(kernel, spec, launch)

    def totals(self) -> list[Arrays]:
        """Each layer's gradients, by the names of its operands."""
        parts = [
            ({"w": of_w["parts"].reshape(-1, *shape)} if of_w else {}) | layer.parts
            for of_w, shape, layer in zip(
                self.weight_sources(), self.shapes, self.gradients.layers, strict=True
            )
        ]
        arrays, structure = jax.tree.flatten(parts)
        totals = [array[0] for array in arrays]
        several = [i for i, array in enumerate(arrays) if len(array) > 1]
        for first in range(0, len(several), MAX_MEMBERS):
            own = {i: Result(totals[i].shape) for i in several[first : first + MAX_MEMBERS]}
            specs = self._dealt([Member("store", {"parts": arrays[i]}, own[i]) for i in own])
            specs = [spec | {"w": total} for spec, total in zip(specs, own.values(), strict=True)]
            made = self._launch("update", specs, {})
            for i, total in own.items():
                totals[i] = made[total]
        return jax.tree.unflatten(structure, totals)

    def squares(self, settings: Array, members: Sequence[Member]) -> Array:
        """Terms of the squared norm of the members' gradients, as the global clip sees them."""
        specs = [spec | {"w": m.w} for m, spec in zip(members, self._dealt(members), strict=True)]
        squares = Result((_blocks_of(specs),))
        options = {"settings": settings, "counters": self.gradients.counters, "squares": squares}
        return self._launch("update", specs, options | {"only_measures": True})[squares]

    def step(
        self,
        members: Sequence[Member],
        options: Mapping[str, Any],
        pack: Array | None,
        counters: Arrays,
    ) -> tuple[list[Member], Array | None, Arrays]:
        """The members, the pack and the counters after the step.

        The `pack` has the moments of the first members. The launch that is given the `counters`
        also adds up the loss, and returns it among them as "value".
        """
        total = Member("store", {"parts": self.gradients.losses}, Result(()))
        adds_loss = bool(counters) and not self.gradients.launch
        specs = self._dealt([*members, total] if adds_loss else members)
        shared, packed = _overwritten(pack), 0
        for member, spec in zip(members, specs, strict=False):
            spec |= {"w": _overwritten(member.w), "moments": _overwritten(member.moments)}
            spec["moment_gap"] = member.w.size
            if pack is not None and packed < pack.shape[1]:
                spec |= {"moments": shared, "first_moment": packed, "moment_gap": pack.shape[1]}
                packed += member.w.size
        counted = {name: _overwritten(array) for name, array in counters.items()}
        if adds_loss:
            specs[-1]["w"] = total.w

        squares, bounds = options.get("squares"), self.gradients.bounds
        known = {
            "counters": self.gradients.counters,
            "square_count": 0 if squares is None else squares.size,
            "bound_count": len(bounds),
            "bounds": [
                bound | {name.replace("of", "count"): own.size for name, own in bound.items()}
                for bound in bounds
            ],
        }
        new = self._launch("update", specs, {**options, **known, **counted})
        stepped = [
            dataclasses.replace(
                m, w=new[spec["w"]], moments=None if m.moments is None else new[spec["moments"]]
            )
            for m, spec in zip(members, specs, strict=False)
        ]
        value = total.w if adds_loss else self.gradients.losses
        totals = counted | {"value": value} if counters else {}
        return stepped, new.get(shared), {name: new[buffer] for name, buffer in totals.items()}
