"""How many parts a sum is cut into. This depends on shapes alone, so results are repeatable."""

import math

from .._base.arguments import arithmetic_type
from .._primitive import Shaped, Site, Spec, nominal

# Enough to keep a large machine busy: threads, or four blocks for each multiprocessor.
_WANTED_TASKS = {"cpu": 32, "cuda": 528}
# The fewest elements that repay a task of their own.
_TASK_ELEMENTS = {"cpu": 16384, "cuda": 2048}


def matrix_shape(array: Shaped) -> tuple[int, int]:
    """The rows and columns of an array of shape ``[..., columns]``."""
    *rows, columns = map(nominal, array.shape)
    return math.prod(rows), columns


def parts_of(site: Site, elements: int, *, at_most: int, beside: int = 1) -> int:
    """Parts for a sum over `elements`, where `beside` such sums are independent in each group."""
    wanted = math.ceil(_WANTED_TASKS[site.kernels] / (site.groups * beside))
    return max(1, min(wanted, at_most, elements // _TASK_ELEMENTS[site.kernels]))


def row_parts(site: Site, x: Shaped, least_rows: int) -> int:
    """Parts for the column sums of x. Each has enough rows to keep the partial sums small."""
    rows, columns = matrix_shape(x)
    return parts_of(site, rows * columns, at_most=rows // least_rows)


def list_scratch(site: Site, arrays: list[Spec]) -> Spec:
    """One partial result for each part of each array."""
    largest = max(math.prod(map(nominal, array.shape)) for array in arrays)
    parts = parts_of(site, largest // 4, at_most=512)
    return Spec((len(arrays), parts), arithmetic_type(arrays[0].dtype))
