"""Chooses how to compute `left @ right + addends`. See Note [Planners use real sizes]."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Target
from thunder_like.executors.cpu.planning import shared_out
from thunder_like.executors.cpu.products import coded, dots, gemm
from thunder_like.executors.cpu.products.packing import strip_words
from thunder_like.executors.cpu.toolkit.division import parts, round_up
from thunder_like.executors.cpu.toolkit.matrices import Dtypes
from thunder_like.executors.cpu.toolkit.tiles import (
    LINE_WORDS,
    SUM_DEPTH,
    choose_tile,
    has_matrix_unit,
    multiplies_pairs,
)
from thunder_like.launch.plan import Buffer, Launch, Plan

_TALLEST_BLOCK = 1200
_FEW_ROWS = 16  # packing `right` does not pay for this many
_SLAB_WIDTH = 256  # or half as much again, if `left` must be packed for every slab
_PASSING_BYTES = 340 << 10  # of the cache, for the strips and sums that go through it
_SLAB_DEPTH = 256
_STRIP_DEPTH = 192  # so that the strips which are packed together stay in the cache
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


def plan_product(machine: Machine, *operands: Buffer) -> Plan:
    """The operands are the addends, `left` and `right`, as for `addmm`, `baddbmm` or `addmv`."""
    *_, left, right = operands
    shape, dtype = left.shape[:-1] + right.shape[max(len(left.shape) - 1, 1) :], left.dtype
    result = Buffer.contiguous(shape, dtype)
    problem = _problem(machine, result, *operands)
    return Plan(_route(problem, machine, result, *operands), result)


def plan_product_into(machine: Machine, result: Buffer, *operands: Buffer) -> Plan:
    """For a contiguous result that is given."""
    return Plan(_route(_problem(machine, result, *operands), machine, result, *operands), ())


def plan_float_product(machine: Machine, left: Buffer, right: Buffer) -> Plan:
    """For matrices of any dtypes, and a result in float32."""
    result = Buffer.contiguous((left.shape[0], right.shape[1]), torch.float32)
    problem = _problem(machine, result, left, right)
    return Plan(_own_route(problem, machine, result, left, right) if problem.rows else [], result)


def plan_coded_product(
    machine: Machine, coding: coded.Coding, left: Buffer, codes: Buffer, *sides: Buffer
) -> Plan:
    """The result is float32. The sides are the scales, and any tensor of zeros."""
    (rows, depth), columns, target = left.shape, codes.shape[1], machine.target
    result = Buffer.contiguous((rows, columns), torch.float32)
    problem = _problem(machine, result, left, codes)
    if rows > dots.MOST_ROWS:
        problem = problem._replace(right=Strides(0, 1, codes.strides[1]))
        variant = _variant(problem, Dtypes(result.dtype, left.dtype, codes.dtype), target, depth)
        variant = replace(variant, coding=coding, right_unit_axis=0)
        launch = _launch_tiles(problem, variant, machine, depth, result, (left, codes), sides)
        return Plan([launch], result)
    launches = [_coded_dots(problem, target, coding, left, (result, codes, *sides))] if rows else []
    return Plan(launches, result)


def plan_siblings(
    machine: Machine,
    dtype: torch.dtype,
    coding: coded.Coding | None,
    addends: int,
    count: int,
    left: Buffer,
    *others: Buffer,
) -> Plan:
    """See Note [Siblings]. `others` has each one's addends, weight and any sides, in turn."""
    (rows, depth), each, products = left.shape, len(others) // count, []
    for start in range(0, len(others), each):
        result = Buffer.contiguous((rows, others[start + addends].shape[1]), dtype)
        products.append((result, *others[start : start + each]))
    results = [result for result, *_ in products]
    operands = results[0], *others[:addends], left, others[addends]
    columns = sum(result.shape[1] for result in results)
    workers = machine.threads_for(max(rows, 8) * columns * depth)
    problem = _problem(machine, *operands)._replace(columns=columns, workers=workers)
    if coding:
        return Plan([_coded_dots(problem, machine.target, coding, left, *products)], results)
    rest = dots.Siblings.arguments(products)
    return Plan(_plan_dots(problem, machine.target, *operands, siblings=rest), results)


def _coded_dots(
    problem: Problem,
    target: Target,
    coding: coded.Coding,
    left: Buffer,
    *products: Sequence[Buffer],
) -> Launch:
    (rows, depth), (result, *weight) = left.shape, products[0]
    widths, siblings = coded.lanes_for(target, coding, depth), dots.Siblings.arguments(products)
    kernel = coded.coded_dots_kernel(target, left.dtype, coding, rows, widths, bool(siblings))
    words, tensors = round_up(rows * depth, LINE_WORDS), (result, left, *weight)
    strides = (n for x in tensors for n in x.broadcast_strides(2))
    numbers = (problem.workers, words, problem.columns, depth, *strides)
    return shared_out(kernel, problem.workers, numbers, words, *tensors, *siblings)


def _route(problem: Problem, machine: Machine, result: Buffer, *operands: Buffer) -> list[Launch]:
    dtype = result.dtype
    # Our kernels share out results, so a single one would be left to one thread.
    is_long_dot = not result.shape and dtype == torch.float32 and problem.depth >= _LONG_DOT
    if is_long_dot or not _suits_our_kernels(problem, dtype, machine):
        return _plan_library(result, *operands)
    return _own_route(problem, machine, result, *operands)


def _own_route(
    problem: Problem, machine: Machine, result: Buffer, *operands: Buffer
) -> list[Launch]:
    target = machine.target
    for way in (problem, problem.transposed):
        if way.rows <= dots.MOST_ROWS and way.left.column == way.right.row == 1:
            return _plan_dots(way, target, result, *operands)
    if _weighs_rows(problem, operands[-1].dtype, machine):
        return _plan_weighted_rows(problem, target, result, *operands)
    way = min(problem, problem.transposed, key=lambda way: _cycles(way, target))
    if _splits_sum(way):
        return _plan_split(way, machine, result, *operands)
    return _plan_tiles(way, machine, way.depth, result, *operands)


def _problem(machine: Machine, *layouts: Buffer) -> Problem:
    """A vector on the right is one column, and a matrix is a batch of one."""
    result, *addends, left, right = layouts
    suffix = (0,) * (len(right.shape) == 1)

    def sizes_and_strides(layout: Buffer, shape: tuple[int, ...], suffix: tuple[int, ...]) -> tuple:
        *_, batch, row, column = (0, 0, 0, *layout.broadcast_strides(len(shape)), *suffix)
        *_, batches, rows, columns = (1, 1, 1, *shape, *(1 for _ in suffix))
        return (batches, rows, columns), Strides(batch, row, 1 if columns == 1 else column)

    (batches, rows, depth), left_strides = sizes_and_strides(left, left.shape, ())
    (_, _, columns), right_strides = sizes_and_strides(right, right.shape, suffix)
    results = tuple(sizes_and_strides(x, result.shape, suffix)[1] for x in (result, *addends))
    # Reading an operand takes about as long as using it eight times.
    workers = machine.threads_for(batches * max(rows, 8) * max(columns, 8) * depth)
    return Problem(batches, rows, columns, depth, results, left_strides, right_strides, workers)


def _suits_our_kernels(problem: Problem, dtype: torch.dtype, machine: Machine) -> bool:
    batches, rows, columns, depth, results, *_ = problem
    if not batches * rows * columns * depth or any(strides.column != 1 for strides in results):
        return False
    if batches == 1 and (min(rows, columns) == 1 or depth == 1) and depth < _SHORT_SUM:
        return False
    return not prefers_library(rows, columns, dtype, machine)


def prefers_library(rows: int, columns: int, dtype: torch.dtype, machine: Machine) -> bool:
    if min(rows, columns) <= dots.MOST_ROWS:  # it waits for memory, whatever does the arithmetic
        return False
    if machine.library_wins is not None:
        return machine.library_wins
    is_large = dtype == torch.float32 and min(rows, columns) > _SMALL_SIDE
    return has_matrix_unit(machine.target, dtype) or (is_large and machine.has_tuned_libraries)


def _dtypes(result: Buffer, *operands: Buffer) -> Dtypes:
    return Dtypes(result.dtype, operands[-2].dtype, operands[-1].dtype)


def _plan_library(result: Buffer, *operands: Buffer) -> list[Launch]:
    by_rank = [
        (torch.dot, torch.dot),
        (torch.mv, torch.addmv),
        (torch.mm, torch.addmm),
        (torch.bmm, torch.baddbmm),
    ]
    product = Launch(by_rank[len(result.shape)][len(operands) > 2], operands[-3:], out=result)
    return [product, *(Launch(torch.Tensor.add_, (result, addend)) for addend in operands[:-3])]


def _plan_dots(
    problem: Problem,
    target: Target,
    result: Buffer,
    *operands: Buffer,
    siblings: Sequence[Any] = (),
) -> list[Launch]:
    addends, workers = len(problem.results) - 1, problem.workers
    kernel = dots.dots_kernel(
        target,
        _dtypes(result, *operands),
        problem.rows,
        addends,
        problem.is_transposed,
        bool(siblings),
    )
    numbers = (workers, problem.batches, problem.columns, problem.depth, *problem.strides)
    return [shared_out(kernel, workers, numbers, 0, result, *operands, *siblings)]


def _weighs_rows(problem: Problem, dtype: torch.dtype, machine: Machine) -> bool:
    is_large = problem.columns * problem.depth * dtype.itemsize > machine.cache_bytes
    is_wide = problem.columns >= _SMALL_SIDE and problem.right.column == 1
    is_deep = problem.depth >= _SHORT_SUM * problem.workers
    return (
        problem.batches == 1 and problem.rows <= dots.MOST_ROWS and is_large and is_wide and is_deep
    )


def _plan_weighted_rows(
    problem: Problem, target: Target, result: Buffer, *operands: Buffer
) -> list[Launch]:
    _, rows, columns, depth, _, left, right, workers, _ = problem
    kernel = dots.weighted_rows_kernel(target, _dtypes(result, *operands), rows)
    numbers = (workers, columns, depth, *left[1:], *right[1:])
    sums = Buffer.contiguous((workers, rows, columns), torch.float32)
    first = shared_out(kernel, workers, numbers, 0, sums, *operands[-2:])
    return [first, _total(problem, target, sums, result, *operands[:-2])]


def _total(
    problem: Problem, target: Target, sums: Buffer, result: Buffer, *addends: Buffer
) -> Launch:
    """Adds up the parts of the product in `sums`, and the addends."""
    _, rows, columns, _, results, *_ = problem
    workers = min(problem.workers, rows, parts(rows * columns, _STREAM_WORDS))
    kernel = dots.total_kernel(target, result.dtype, len(addends))
    numbers = (workers, sums.shape[0], rows, columns, *(n for x in results for n in x[1:]))
    return shared_out(kernel, workers, numbers, 0, result, *addends, sums)


def _cycles(problem: Problem, target: Target) -> float:
    _, rows, columns, depth, _, left, right, _, is_transposed = problem
    packing = columns * {1: 0.3, 0: 0.6, None: 2}[right.unit_axis]
    packing += 0.5 * rows * parts(columns, _SLAB_DEPTH) * (left.unit_axis == 0)
    step = choose_tile(target, rows, columns).cycles(rows, columns)
    cycles = (step + packing) * depth + rows * columns * is_transposed
    return cycles * (1.05 if is_transposed else 1)  # a near tie is not worth another kernel


def _splits_sum(problem: Problem) -> bool:
    """Workers that shared out a small result would each read and pack most of both operands."""
    side = max(problem.rows, problem.columns, _SLAB_DEPTH)
    return (
        problem.batches == 1 and problem.workers > 1 and problem.depth >= 2 * side * problem.workers
    )


def _plan_split(
    problem: Problem, machine: Machine, result: Buffer, *operands: Buffer
) -> list[Launch]:
    depth = round_up(parts(problem.depth, problem.workers), LINE_WORDS)
    count, size = parts(problem.depth, depth), math.prod(result.shape)
    split = problem._replace(
        batches=count,
        depth=depth,
        results=(problem.results[0]._replace(batch=size),),
        left=problem.left._replace(batch=depth * problem.left.column),
        right=problem.right._replace(batch=depth * problem.right.row),
    )
    sums = Buffer((count, *result.shape), (size, *result.strides), torch.float32)
    last_depth = problem.depth - depth * (count - 1)
    first = _plan_tiles(split, machine, last_depth, sums, *operands[-2:])
    upright = problem.transposed if problem.is_transposed else problem
    return [*first, _total(upright, machine.target, sums, result, *operands[:-2])]


def _plan_tiles(
    problem: Problem, machine: Machine, last_depth: int, result: Buffer, *operands: Buffer
) -> list[Launch]:
    variant = _variant(problem, _dtypes(result, *operands), machine.target, last_depth)
    return [_launch_tiles(problem, variant, machine, last_depth, result, operands)]


def _launch_tiles(
    problem: Problem,
    variant: gemm.Variant,
    machine: Machine,
    last_depth: int,
    result: Buffer,
    operands: Sequence[Buffer | None],
    sides: Sequence[Buffer] = (),
) -> Launch:
    sizes = _sizes(problem, variant, last_depth, machine)
    if len(problem.results) == 1:
        problem = problem._replace(results=(*problem.results, Strides(0, 0, 0)))
        operands = None, *operands
    numbers = (*sizes, *problem.strides, *(n for x in sides for n in x.broadcast_strides(2)))
    kernel, tensors = gemm.gemm_kernel(variant), (result, *operands, *sides)
    return shared_out(kernel, sizes.workers, numbers, sizes.scratch_words, *tensors)


def _variant(problem: Problem, dtypes: Dtypes, target: Target, last_depth: int) -> gemm.Variant:
    """Beside bfloat16, a weight of integers is rounded to that, as eager's wide one is."""
    left, right = problem.left, problem.right
    is_narrow = dtypes.right == torch.bfloat16 or not dtypes.right.is_floating_point
    can_pair = dtypes.left == torch.bfloat16 and is_narrow and last_depth % 2 == 0
    pairs = can_pair and multiplies_pairs(target)
    tile = choose_tile(target, problem.rows, problem.columns, pairs)
    left_dtype, right_dtype = dtypes[:0:-1] if problem.is_transposed else dtypes[1:]
    left_has_words = (
        left.column == 1 and left_dtype == torch.bfloat16 if pairs else left_dtype == torch.float32
    )
    return gemm.Variant(
        tile,
        dtypes,
        left.unit_axis,
        right.unit_axis,
        problem.is_transposed,
        addends=max(len(problem.results) - 1, 1),
        packs_left=not left_has_words or left.unit_axis == 0,
        packs_right=right_dtype != torch.float32 or right.column != 1 or problem.rows > _FEW_ROWS,
    )


def _sizes(
    problem: Problem, variant: gemm.Variant, last_depth: int, machine: Machine
) -> gemm.Sizes:
    tile, (batches, rows, columns, depth, *_) = variant.tile, problem
    depth, last_depth = depth // (1 + tile.pairs), last_depth // (1 + tile.pairs)
    slab_words = max(machine.cache_bytes // 2, machine.cache_bytes - _PASSING_BYTES) // 4
    usual_width = _SLAB_WIDTH + _SLAB_WIDTH // 2 * variant.packs_left
    deepest = max(slab_words // min(round_up(columns, tile.columns), usual_width), _SLAB_DEPTH)
    if variant.packs_left and variant.left_unit_axis != 1:
        deepest = _STRIP_DEPTH
    slab_depth = min(round_up(parts(depth, parts(depth, deepest)), LINE_WORDS), depth)
    widest = max(slab_words // slab_depth // tile.columns, 1) * tile.columns
    if not variant.packs_right and depth * columns > 2 * slab_words:
        slab_depth, widest = _STREAMS * (1 + (rows > tile.rows)), _STREAM_WORDS
    height, width = _block(problem, variant, min(widest, _STREAM_WORDS))
    slab = max(slab_depth * (width if variant.packs_right else tile.columns), width * tile.columns)
    strips = strip_words(tile, slab_depth) * gemm.STRIPS_PACKED_TOGETHER * variant.packs_left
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
