"""Forms gradients and steps parameters. `UpdateSpec` in ``ffi/fused/spec.h`` has the terms."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._ffi import Arrays, Spec, numbered
from .._optimizers import Rule
from .._stepping import GOOD_STEPS_TO_DOUBLE, LARGEST_DYNAMIC_SCALE
from ..ops._product import dot
from . import plans
from .call import Caller, Launch, enumerator, type_code
from .layers import Gradients
from .plans import THREADS
from .tiles import WARP, ceil_div, shared_layout

# As in spec.h. So many members' addresses fit the arguments of a kernel.
MAX_MEMBERS = 40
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


def _slots(stem_of: Mapping[str, Any], number: int | str = "") -> dict[str, str]:
    return {name: f"{name}{number}" for name, array in stem_of.items() if array is not None}


@dataclasses.dataclass(frozen=True)
class Updater:
    """What the launches that end one step share."""

    call: Caller
    gradients: Gradients
    shapes: Sequence[tuple[int, ...]]  # of the weight matrices
    clips: bool  # then a launch measures the gradients before the update's

    @property
    def _x(self) -> Array:
        return self.gradients.layers[0].a

    @functools.cached_property
    def plan(self) -> plans.GradientPlan:
        x, call = self._x, self.call
        return plans.plan_gradients(
            call.device.gpu, len(x), self.shapes, x.dtype.itemsize, call.groups, self.clips
        )

    def weight_sources(self) -> list[Arrays]:
        """Where the update finds each weight matrix's gradient."""
        plan = self.plan
        sources: list[Arrays] = [{"a": layer.a, "dz": layer.dz} for layer in self.gradients.layers]
        for i, (rows, columns) in enumerate(self.shapes):
            if plan.by_xla[i]:
                gradient = dot(sources[i]["a"], sources[i]["dz"], ((0,), (0,)), False)
                sources[i] = {"parts": gradient[:rows, :columns]}
        if plan.is_stored:
            ours = [i for i, by_xla in enumerate(plan.by_xla) if not by_xla]
            members = [Member("store", sources[i], Spec(self.shapes[i], jnp.float32)) for i in ours]
            parts = [
                {"parts": Spec((plan.tiling.splits, *m.w.shape), jnp.float32)} for m in members
            ]
            specs = [spec | _slots(parts[n], n) for n, spec in enumerate(self._dealt(members))]
            stored = self._launch(
                "weight_gradients", specs, {}, numbered(m.source for m in members), numbered(parts)
            )
            for n, i in enumerate(ours):
                sources[i] = {"parts": stored[f"parts{n}"]}
        return sources

    def _dealt(self, members: Sequence[Member]) -> list[dict[str, Any]]:
        """Each member's spec, with its run of blocks."""
        tiling, specs, first_block = self.plan.tiling, [], 0
        for number, member in enumerate(members):
            rows, columns = member.matrix
            if "dz" in member.source:
                blocks = tiling.tiles(rows, columns) * tiling.splits
                own: dict[str, Any] = {"a_is_raw": member.source["a"] is self._x}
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
            specs.append(own | shape | action | _slots(member.source, number))
            first_block += blocks
        return specs

    def _launch(
        self,
        kernel: str,
        members: list[dict[str, Any]],
        options: Mapping[str, Any],
        operands: Mapping[str, Any],
        results: Mapping[str, Spec],
        overwritten: Sequence[str] = (),
    ) -> Arrays:
        plan, x = self.plan, self._x
        has_products = any("dz" in member for member in members)
        pipeline = plan.tiling.pipeline_bytes(len(x), x.dtype.itemsize, x.dtype.itemsize)
        # The teams add their parts through a quad for each thread.
        used = max(16 * THREADS, max(pipeline, plan.tiling.sums_bytes) * has_products)
        offsets, shared_bytes = shared_layout(0, used, _OPTIMISER_BYTES, THREADS)
        update = {"batch": len(x), "member_count": len(members), "members": members, **options}
        spec = {
            "type": type_code(x.dtype),
            "tiling": plan.tiling._asdict(),
            **offsets,
            "update": update,
        }
        blocks = _blocks_of(members)
        launch = Launch(blocks, THREADS, shared_bytes, plan.blocks_at_once if has_products else 4)
        present = {name: array for name, array in operands.items() if array is not None}
        factors = (member[name] for member in members if "dz" in member for name in ("a", "dz"))
        depth = plan.tiling.stage_depth(x.dtype.itemsize)
        boxes = plan.tiling.boxes(x.dtype.itemsize, **dict.fromkeys(factors, depth))
        return self.call(kernel, spec, launch, present, results, overwritten, boxes)

    def squares(self, rule: Rule, members: Sequence[Member]) -> Array:
        """Terms of the squared norm of the members' gradients, as the global clip sees them."""
        specs = [spec | {"w": f"w{n}"} for n, spec in enumerate(self._dealt(members))]
        scalars = {"settings": rule.settings, "counters": self.gradients.counters}
        results = {"squares": Spec((_blocks_of(specs),), jnp.float32)}
        options = _slots(scalars | results) | {"only_measures": True}
        operands = numbered(member.source | {"w": member.w} for member in members)
        return self._launch("update", specs, options, operands | scalars, results)["squares"]

    def step(
        self,
        rule: Rule,
        members: Sequence[Member],
        scalars: Mapping[str, Any],
        pack: Array | None,
        counted: Arrays,
    ) -> Arrays:
        """The results "new_w0", "new_moments0" and so on.

        The `pack` has the moments of the first members, and becomes "new_moments". The launch
        that is given the counters in `counted` also advances them, and gives the loss as "value".
        """
        in_place = (
            numbered({"w": m.w, "moments": m.moments} for m in members)
            | counted
            | {"moments": pack}
        )
        value = {"value": Spec((), jnp.float32)} if counted else {}
        total = [Member("store", {"parts": self.gradients.losses}, spec) for spec in value.values()]
        specs, in_pack = self._dealt([*members, *total]), 0
        for number, (member, spec) in enumerate(zip(members, specs, strict=False)):
            spec |= _slots({"w": member.w, "moments": member.moments}, number) | {
                "moment_gap": member.w.size
            }
            if pack is not None and in_pack < pack.shape[1]:
                spec |= {"moments": "moments", "first_moment": in_pack, "moment_gap": pack.shape[1]}
                in_pack += member.w.size
        if counted:
            specs[-1]["w"] = "value"

        scalars = {**scalars, "settings": rule.settings, "counters": self.gradients.counters}
        bounds = self.gradients.bounds
        options = _slots(scalars | counted) | {
            "moment_count": rule.moment_count,
            "nesterov": rule.nesterov,
            "square_count": 0 if scalars.get("squares") is None else scalars["squares"].size,
            "bound_count": len(bounds),
            "bounds": [
                _slots(b, n) | {"count_a": b["of_a"].size, "count_dz": b["of_dz"].size}
                for n, b in enumerate(bounds)
            ],
            "good_steps_to_double": GOOD_STEPS_TO_DOUBLE,
            "largest_loss_scale": LARGEST_DYNAMIC_SCALE,
        }
        operands = (
            numbered(m.source for m in (*members, *total)) | numbered(bounds) | scalars | in_place
        )
        overwritten = [name for name, array in in_place.items() if array is not None]
        return self._launch("update", specs, options, operands, value, overwritten)
