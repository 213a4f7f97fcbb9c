"""Chooses how to compute `left @ right + addends`. See Note [Plans use real sizes]."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.native import Target, empty_strided, using_target
from thunder_like.executors.cpu.native.pool import SMALLEST_POOLED_BYTES
from thunder_like.executors.cpu.native.recipes import Fresh, Recipe
from thunder_like.executors.cpu.products import dots, gemm
from thunder_like.executors.cpu.products.layouts import Layout
from thunder_like.executors.cpu.toolkit.division import parts, round_up
from thunder_like.executors.cpu.toolkit.resources import Threads, cache_bytes, launching
from thunder_like.executors.cpu.toolkit.tiles import (
    LINE_WORDS,
    SUM_DEPTH,
    choose_tile,
    has_matrix_unit,
    multiplies_pairs,
)
from thunder_like.ir.strides import contiguous_strides

Plan = Callable[..., torch.Tensor]  # takes the addends, left and right

_TALLEST_BLOCK = 1200
_FEW_ROWS = 16  # packing `right` does not pay for this many
_FEW_TILES = 4
_SLAB_DEPTH = 256
_STREAMS = 8  # how many rows of a large unpacked `right` are read side by side
_STREAM_WORDS = 4096
_SMALL_SIDE = 128
_SHORT_SUM = 16
_LONG_DOT = 1 << 16


class Strides(NamedTuple):
    batch: int
    row: int
    column: int

    @property
    def transposed(self) -> Strides:
        return Strides(self.batch, self.column, self.row)

    @property
    def unit_axis(self) -> int | None:
        return 1 if self.column == 1 else 0 if self.row == 1 else None


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    results: tuple[Strides, ...]  # of the output, then of each addend
    left: Strides
    right: Strides
    workers: int
    is_transposed: bool = False

    @property
    def transposed(self) -> Problem:
        """The same product as `right.T @ left.T`."""
        sizes = self.batches, self.columns, self.rows, self.depth
        results = tuple(strides.transposed for strides in self.results)
        operands = self.right.transposed, self.left.transposed
        return Problem(*sizes, results, *operands, self.workers, not self.is_transposed)

    @property
    def strides(self) -> tuple[int, ...]:
        """In the order of the caller's tensors."""
        operands = (self.right, self.left) if self.is_transposed else (self.left, self.right)
        return tuple(itertools.chain(*self.results, *operands))


def plan_product(threads: Threads, target: Target, dtype: torch.dtype, *layouts: Layout) -> Plan:
    """The layouts are of the addends, `left` and `right`, as for `addmm`, `baddbmm` or `addmv`."""
    *_, left, right = layouts
    shape = left.shape[:-1] + right.shape[max(len(left.shape) - 1, 1) :]
    result = Layout(shape, contiguous_strides(shape))
    problem = _problem(threads, result, *layouts)
    # Our kernels share out results, so a single one would be left to one thread.
    is_long_dot = not shape and dtype == torch.float32 and problem.depth >= _LONG_DOT
    if is_long_dot or not _suits_our_kernels(problem, dtype, target):
        return _plan_library(result, dtype, len(layouts) - 2)
    with using_target(target):
        for way in (problem, problem.transposed):
            if way.rows <= dots.MOST_ROWS and way.left.column == way.right.row == 1:
                return _plan_dots(way, result, dtype, target)
        if _weighs_rows(problem, dtype):
            return _plan_weighted_rows(problem, result, dtype, target)
        way = min(problem, problem.transposed, key=lambda way: _cycles(way, target))
        if _splits_sum(way):
            return _plan_split(way, result, dtype, target)
        return _plan_tiles(way, result, dtype, dtype, target, way.depth)


def _problem(threads: Threads, *layouts: Layout) -> Problem:
    """A vector on the right is one column, and a matrix is a batch of one."""
    result, *addends, left, right = layouts
    suffix = (0,) * (len(right.shape) == 1)

    def sizes_and_strides(layout: Layout, shape: tuple[int, ...], suffix: tuple[int, ...]) -> tuple:
        *_, batch, row, column = (0, 0, 0, *layout.expanded(shape), *suffix)
        *_, batches, rows, columns = (1, 1, 1, *shape, *(1 for _ in suffix))
        return (batches, rows, columns), Strides(batch, row, 1 if columns == 1 else column)

    (batches, rows, depth), left_strides = sizes_and_strides(left, left.shape, ())
    (_, _, columns), right_strides = sizes_and_strides(right, right.shape, suffix)
    results = tuple(sizes_and_strides(x, result.shape, suffix)[1] for x in (result, *addends))
    # Reading an operand takes about as long as using it eight times.
    workers = threads.for_work(batches * max(rows, 8) * max(columns, 8) * depth)
    return Problem(batches, rows, columns, depth, results, left_strides, right_strides, workers)


def _suits_our_kernels(problem: Problem, dtype: torch.dtype, target: Target) -> bool:
    batches, rows, columns, depth, results, *_ = problem
    if not batches * rows * columns * depth or any(strides.column != 1 for strides in results):
        return False
    if batches == 1 and (min(rows, columns) == 1 or depth == 1) and depth < _SHORT_SUM:
        return False
    return not prefers_library(rows, columns, dtype, target)


def prefers_library(rows: int, columns: int, dtype: torch.dtype, target: Target) -> bool:
    """For large float32 products the libraries are well tuned, except on AMD's processors."""
    is_large = dtype == torch.float32 and min(rows, columns) > _SMALL_SIDE
    is_amd = "sse4a" in target.features
    return has_matrix_unit(target, dtype) or (is_large and not is_amd)


def _plan_library(result: Layout, dtype: torch.dtype, addends: int) -> Plan:
    by_rank: list[tuple[Plan, Plan]] = [
        (torch.dot, torch.dot),
        (torch.mv, torch.addmv),
        (torch.mm, torch.addmm),
        (torch.bmm, torch.baddbmm),
    ]
    function = by_rank[len(result.shape)][addends > 0]
    if addends < 2 and Fresh(*result, dtype).bytes < SMALLEST_POOLED_BYTES:
        return function

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        out = function(*tensors[-3:], out=empty_strided(*result, dtype))
        for addend in tensors[:-3]:
            out += addend
        return out

    return run


def _plan_dots(problem: Problem, result: Layout, dtype: torch.dtype, target: Target) -> Plan:
    addends, workers = len(problem.results) - 1, problem.workers
    launch = dots.dots_kernel(target, dtype, problem.rows, addends, problem.is_transposed)
    numbers = (workers, problem.batches, problem.columns, problem.depth, *problem.strides)
    return launching(launch, workers, numbers, 0, [Fresh(*result, dtype)])


def _weighs_rows(problem: Problem, dtype: torch.dtype) -> bool:
    is_large = problem.columns * problem.depth * dtype.itemsize > cache_bytes()
    is_wide = problem.columns >= _SMALL_SIDE and problem.right.column == 1
    is_deep = problem.depth >= _SHORT_SUM * problem.workers
    return (
        problem.batches == 1 and problem.rows <= dots.MOST_ROWS and is_large and is_wide and is_deep
    )


def _plan_weighted_rows(
    problem: Problem, result: Layout, dtype: torch.dtype, target: Target
) -> Plan:
    _, rows, columns, depth, _, left, right, workers, _ = problem
    launch = dots.weighted_rows_kernel(target, dtype, rows)
    numbers = (workers, columns, depth, *left[1:], *right[1:])
    partial_sums = Fresh((workers, rows, columns), (rows * columns, columns, 1), torch.float32)
    first = launching(launch, workers, numbers, 0, [partial_sums])
    return _totalled(first, workers, problem, Fresh(*result, dtype), target)


def _totalled(first: Any, count: int, problem: Problem, result: Fresh, target: Target) -> Plan:
    """`first(left, right)` gives `count` parts of the product, to which this adds the addends."""
    _, rows, columns, _, results, *_ = problem
    workers = min(problem.workers, rows, parts(rows * columns, _STREAM_WORDS))
    launch = dots.total_kernel(target, result.dtype, len(results) - 1)
    numbers = (workers, count, rows, columns, *(n for strides in results for n in strides[1:]))
    second = launching(launch, workers, numbers, 0, [result])

    def run(*tensors: torch.Tensor) -> Any:
        return second(*tensors[:-2], first(*tensors[-2:]))

    def recipe(*tensors: Any) -> Recipe:
        earlier = first.recipe(*tensors[-2:])
        later = second.recipe(*tensors[:-2], *earlier.results)
        return Recipe(earlier.launches + later.launches, later.results)

    run.recipe = recipe  # type: ignore[attr-defined]
    return run


def _cycles(problem: Problem, target: Target) -> float:
    _, rows, columns, depth, _, left, right, _, is_transposed = problem
    packing = columns * {1: 0.3, 0: 0.6, None: 2}[right.unit_axis]
    packing += 0.5 * rows * parts(columns, _SLAB_DEPTH) * (left.unit_axis == 0)
    step = choose_tile(target, rows, columns).cycles(rows, columns)
    return (step + packing) * depth + rows * columns * is_transposed


def _splits_sum(problem: Problem) -> bool:
    """Workers that shared out a small result would each read and pack most of both operands."""
    side = max(problem.rows, problem.columns, _SLAB_DEPTH)
    return (
        problem.batches == 1 and problem.workers > 1 and problem.depth >= 2 * side * problem.workers
    )


def _plan_split(problem: Problem, result: Layout, dtype: torch.dtype, target: Target) -> Plan:
    depth = round_up(parts(problem.depth, problem.workers), LINE_WORDS)
    count, size = parts(problem.depth, depth), math.prod(result.shape)
    split = problem._replace(
        batches=count,
        depth=depth,
        results=(problem.results[0]._replace(batch=size),),
        left=problem.left._replace(batch=depth * problem.left.column),
        right=problem.right._replace(batch=depth * problem.right.row),
    )
    stacked = Layout((count, *result.shape), (size, *result.strides))
    last_depth = problem.depth - depth * (count - 1)
    first = _plan_tiles(split, stacked, dtype, torch.float32, target, last_depth)
    upright = problem.transposed if problem.is_transposed else problem
    return _totalled(first, count, upright, Fresh(*result, dtype), target)


def _plan_tiles(
    problem: Problem,
    result: Layout,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    target: Target,
    last_depth: int,
) -> Plan:
    pairs = dtype == torch.bfloat16 and multiplies_pairs(target) and last_depth % 2 == 0
    variant = _variant(problem, dtype, out_dtype, target, pairs)
    sizes = _sizes(problem, variant, last_depth)
    launch, numbers = gemm.gemm_kernel(variant), (*sizes, *problem.strides)
    return launching(
        launch, sizes.workers, numbers, sizes.scratch_words, [Fresh(*result, out_dtype)]
    )


def _variant(
    problem: Problem, dtype: torch.dtype, out_dtype: torch.dtype, target: Target, pairs: bool
) -> gemm.Variant:
    left, right = problem.left, problem.right
    tile = choose_tile(target, problem.rows, problem.columns, pairs)
    left_has_words = left.column == 1 if pairs else dtype == torch.float32
    return gemm.Variant(
        tile,
        dtype,
        out_dtype,
        left.unit_axis,
        right.unit_axis,
        problem.is_transposed,
        addends=len(problem.results) - 1,
        packs_left=not left_has_words or left.unit_axis == 0,
        packs_right=dtype != torch.float32 or right.column != 1 or problem.rows > _FEW_ROWS,
        streams_left=left.column == 1 and problem.columns <= _FEW_TILES * tile.columns,
    )


def _sizes(problem: Problem, variant: gemm.Variant, last_depth: int) -> gemm.Sizes:
    tile, (batches, rows, columns, depth, *_) = variant.tile, problem
    depth, last_depth = depth // (1 + tile.pairs), last_depth // (1 + tile.pairs)
    slab_words = cache_bytes() // 8
    deepest = max(slab_words // min(round_up(columns, tile.columns), 256), _SLAB_DEPTH)
    slab_depth = min(round_up(parts(depth, parts(depth, deepest)), LINE_WORDS), depth)
    widest = max(slab_words // slab_depth // tile.columns, 1) * tile.columns
    if not variant.packs_right and depth * columns > 2 * slab_words:
        slab_depth, widest = _STREAMS * (1 + (rows > tile.rows)), _STREAM_WORDS
    height, width = _block(problem, variant, min(widest, _STREAM_WORDS))
    slab = max(slab_depth * (width if variant.packs_right else tile.columns), width * tile.columns)
    strips = slab_depth * tile.rows * gemm.STRIPS_PACKED_TOGETHER * variant.packs_left
    sums = width * (height if slab_depth < depth or variant.transposed else tile.rows)
    offsets = itertools.accumulate(round_up(words, LINE_WORDS) for words in (slab, strips, sums))
    workers = min(problem.workers, batches * parts(rows, height) * parts(columns, width))
    part_depth = round_up(parts(slab_depth, parts(slab_depth, SUM_DEPTH)), LINE_WORDS)
    return gemm.Sizes(
        workers, batches, rows, columns, depth, last_depth, height, width, slab_depth, part_depth,
        *offsets,
    )  # fmt: skip


def _block(problem: Problem, variant: gemm.Variant, widest: int) -> tuple[int, int]:
    """The height and width of blocks that keep all workers busy with the least packing."""
    tile, workers, (batches, rows, columns, *_) = variant.tile, problem.workers, problem

    def cycles(block: tuple[int, int]) -> float:
        height, width = block
        blocks = batches * parts(rows, height) * parts(columns, width)
        moving = width * (0.2 + 0.3 * variant.packs_right) + height * (
            0.2 + 0.3 * variant.packs_left
        )
        return parts(blocks, workers) * (tile.cycles(height, width) + moving)

    down, across = parts(rows, _TALLEST_BLOCK), parts(columns, widest)
    blocks = [
        (
            round_up(parts(rows, down + a), tile.rows),
            round_up(parts(columns, across + b), tile.columns),
        )
        for a in range(workers)
        for b in range(workers // (a + 1))
    ]
    return min(blocks, key=cycles)
