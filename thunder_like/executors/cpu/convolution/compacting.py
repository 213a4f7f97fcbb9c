"""A convolution that leaves out the channels which are zero at all the pixels of a tile.

Note [Compacting]
Neighbouring pixels are alike, so after a ReLU about a third of the channels are zero at six in a
row. A tile first lists its other channels, and multiplies only those, as quickly as a dense one.
That takes a few percent if nothing is zero, so no sample is needed. Any two listed channels can be
a pair: see `weights.interleaved`. The weight must be finite, as in Note [Skipping zeros].
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution import sparsity
from thunder_like.executors.cpu.convolution.direct import can_pair
from thunder_like.executors.cpu.convolution.epilogue import Writer
from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import declare, look_up
from thunder_like.executors.cpu.convolution.sparsity import CHANNEL_UNIT, Pixel, Pixels, pixel_at
from thunder_like.executors.cpu.convolution.steps import Step
from thunder_like.executors.cpu.convolution.weights import interleaved, panel_format
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Kernel, Table, Target, Value, compile_kernel
from thunder_like.executors.cpu.native.sharing import shared_loop
from thunder_like.executors.cpu.toolkit.division import Number, balanced, even_part, parts
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, Sums, Tile, usual_tile

_BLOCK_WORDS = 288  # of the depth
_MOST_PIXELS, _FEWEST_PIXELS = 198, 54  # in a window
_TASKS_PER_THREAD = 4


class _Record(NamedTuple):
    run_table: Number  # see `blocks_of`
    runs: Number
    block_runs: Number
    depth: Number  # in words
    panels: Number
    splits: Number  # of the panels, for each window
    window: Number  # in pixels
    workers: Number
    thread_words: Number


def compacting_tile(sweep: Sweep, target: Target) -> Tile | None:
    """The tile for a sweep that may gain by it."""
    tile = usual_tile(target, can_pair(sweep, target))
    is_in_words = tile.pairs or sweep.source.dtype == torch.float32
    return tile if is_in_words and _can_compress(tile) and sparsity.suits(sweep, tile) else None


def _can_compress(tile: Tile) -> bool:
    """Whether one instruction moves the chosen lanes of a vector together."""
    return ("avx512vbmi2" if tile.pairs else "avx512f") in tile.target.features


def plan_compacting(sweep: Sweep, curve: str, tile: Tile, machine: Machine) -> Step:
    pixels, summed, in_word = Pixels.of(sweep), sweep.filter.summed, 1 + tile.pairs
    run = even_part(summed, _BLOCK_WORDS * in_word - CHANNEL_UNIT + 1, CHANNEL_UNIT)
    runs, panels = sparsity.blocks_of(sweep, run), sweep.filter.results // tile.columns
    block_runs = even_part(len(runs), _BLOCK_WORDS * in_word // run)
    # A quarter of the cache has this block of the weight, and another quarter the next.
    fitting = max(machine.cache_bytes * in_word // (16 * block_runs * run * tile.columns), 1)
    splits, threads = parts(panels, fitting), machine.threads
    wanted = pixels.total * splits // (threads * _TASKS_PER_THREAD)
    window = even_part(pixels.total, min(max(wanted, _FEWEST_PIXELS), _MOST_PIXELS), tile.rows)
    windows = parts(pixels.total, window)
    splits = min(balanced(splits, windows, threads), panels)
    words = window * parts(panels, splits) * tile.columns * (block_runs < len(runs))
    blocks = Table(itertools.chain(*runs)), len(runs), block_runs
    depth, workers = len(sweep.taps) * summed // in_word, min(threads, windows * splits)
    record = _Record(*blocks, depth, panels, splits, window, workers, words)
    form, numbers = panel_format(sweep, tile, is_skipped=True), (*Slices.of(sweep), *record)
    return Step(_kernel(tile, curve), workers, form, words, (*pixels, *numbers))


@functools.cache
def _kernel(tile: Tile, curve: str) -> Callable[..., None]:
    return compile_kernel(_Builder(tile, curve).build())


class _Builder:
    def __init__(self, tile: Tile, curve: str) -> None:
        self.kernel = kernel = Kernel(tile.target)
        self.tile, self.in_word = tile, 1 + tile.pairs
        element, self.lanes = "i16" if tile.pairs else "i32", tile.lanes * self.in_word
        self.source, self.packed = kernel.pointer(element), kernel.pointer("float")
        scratch = kernel.pointer("float")
        self.writer = Writer(kernel, torch.bfloat16 if tile.pairs else torch.float32, curve)
        self.pixels, self.slices = declare(kernel, Pixels), declare(kernel, Slices)
        self.record = declare(kernel, _Record)
        self.partial = scratch + kernel.thread * self.record.thread_words
        self.table = kernel.local("i64", (_MOST_PIXELS + 2 * tile.rows) * len(Pixel._fields))
        # For each row its values, and then where their weights are in a block, in units of 8 bytes.
        length = (_BLOCK_WORDS + LINE_WORDS) * self.in_word
        lists = kernel.local(element, (tile.rows + 2) * length)
        *self.factors, self.places, self.zeros = (lists + n * length for n in range(tile.rows + 2))
        with kernel.loop(0, length, self.lanes) as at:
            kernel.store(self.zeros + at, kernel.constant(0, element, self.lanes))

    def build(self) -> Kernel:
        kernel, record, total = self.kernel, self.record, self.pixels.total
        windows = parts(total, record.window)
        with shared_loop(kernel, record.workers, windows * record.splits) as task:
            start, split = task % windows * record.window, task // windows
            count = kernel.minimum(record.window, total - start)
            splits = split, split + 1, (task + 1) // windows
            first, last, then = (record.panels * n // record.splits for n in splits)
            self.pixels.tabulate(kernel, self.slices, start, count + 2 * self.tile.rows, self.table)
            with kernel.loop(0, record.runs, record.block_runs) as run:
                self._block(run, count, first, last, then)
        return kernel

    def _block(self, run: Value, count: Value, first: Value, last: Value, then: Value) -> None:
        """For the panels from `first` to `last`. The next task is likely to start at `then`."""
        kernel, tile, record = self.kernel, self.tile, self.record
        stop = kernel.minimum(run + record.block_runs, record.runs)
        is_last, weights = stop.equals(record.runs), self._weights(run)
        ahead = self._weights(stop % record.runs)
        ahead += kernel.select(is_last, then - first, 0) * record.depth * tile.columns
        *_, channels, _ = look_up(record.run_table, 0, 6)
        share = parts(record.block_runs * channels * tile.columns, parts(count, tile.rows))
        share //= self.in_word
        partial = kernel.variable(self.partial)
        with kernel.loop(0, count, tile.rows) as row:
            rows = [kernel.minimum(row + n, count - 1) for n in range(tile.rows)]
            later = [row + (tile.rows + n) for n in range(tile.rows)]
            steps = self._list(rows, later, run, stop)
            pace = kernel.minimum(share // kernel.maximum(steps, 1) + 1, LINE_WORDS)
            with kernel.loop(first, last) as panel:
                channel, offset = panel * tile.columns, panel * record.depth * tile.columns
                with kernel.when(is_last):
                    self.writer.prefetch(self._results(later), channel, tile.columns)
                to_fetch = ahead + (offset + row // tile.rows * share)
                sums = self._multiply(weights + offset, steps, to_fetch, pace)
                with kernel.when(is_last) as otherwise:
                    self._finish(sums, partial.get(), run > 0, rows, channel)
                    otherwise()
                    tile.accumulate(partial.get(), tile.columns, sums, run > 0)
                partial.set(partial.get() + tile.rows * tile.columns)

    def _weights(self, run: Value) -> Value:
        *_, depth = look_up(self.record.run_table, run, 6)
        return self.packed + depth * (self.tile.columns // self.in_word)

    def _results(self, rows: list[Value]) -> list[Value]:
        return [pixel_at(self.table, row).result for row in rows]

    def _list(self, rows: list[Value], later: list[Value], first: Value, last: Value) -> Value:
        """List some runs of `rows`, and fetch those of `later`. It gives the words in a list."""
        kernel, lanes, element = self.kernel, self.lanes, self.source.pointee
        unit, count = self.tile.columns // self.in_word // 2, kernel.variable(0)
        places = kernel.variable(kernel.constant(range(0, lanes * unit, unit), element))
        all_but_sign = (1 << 32 // self.in_word - 1) - 1
        with kernel.loop(first, last) as run:
            *tap, offset, channels, _ = look_up(self.record.run_table, run, 6)
            sources = [self._source(row, tap, offset) for row in rows]
            ahead = [self.source + (pixel_at(self.table, row).source + offset) for row in later]
            with kernel.loop(0, channels, lanes) as at:
                vectors = [kernel.load(source + at, lanes) for source in sources]
                for source in ahead:
                    kernel.prefetch(source + at)
                kept = (functools.reduce(operator.or_, vectors) & all_but_sign).differs(0)
                for into, vector in zip(self._lists, (*vectors, places.get()), strict=True):
                    kernel.store(into + count.get(), kernel.compress(vector, kept))
                count.set(count.get() + kernel.intrinsic("ctpop", kernel.bits(kept)))
                places.set(places.get() + lanes * unit)
        for into in self._lists:  # for an odd last channel to pair with
            kernel.store(into + count.get(), kernel.constant(0, element))
        return count.get() + self.tile.pairs >> self.tile.pairs

    @property
    def _lists(self) -> list[Value]:
        return [*self.factors, self.places]

    def _source(self, row: Value, tap: list[Value], offset: Value) -> Value:
        pixel = pixel_at(self.table, row)
        is_inside = self.pixels.is_inside(self.slices, pixel, tap)
        return self.kernel.select(is_inside, self.source + (pixel.source + offset), self.zeros)

    def _multiply(self, weights: Value, steps: Value, to_fetch: Value, pace: Value) -> Sums:
        """Each tile also fetches its share of the next block, `pace` words at every step."""
        kernel, tile = self.kernel, self.tile
        sums = [[*map(kernel.variable, row)] for row in tile.zeros(kernel)]

        def weights_of(number: Value) -> Value:
            place = kernel.cast("zext", kernel.load(self.places + number), "i64")
            return (weights.pointing_to("i64") + place).pointing_to("float")

        with kernel.loop(0, steps) as step:
            kernel.prefetch(to_fetch + step * pace, level=2)
            if tile.pairs:
                vectors = interleaved(tile, weights_of(step * 2), weights_of(step * 2 + 1))
            else:
                vectors = replace(tile, rows=1).load(weights_of(step), 0)[0]
            for factors, row in zip(self.factors, sums, strict=True):
                word = kernel.splat(kernel.load(factors.pointing_to("float") + step), tile.lanes)
                for vector, total in zip(vectors, row, strict=True):
                    total.set(tile.multiply_add(word, vector, total.get()))
        return [[total.get() for total in row] for row in sums]

    def _finish(
        self, sums: Sums, partial: Value, adds: Value, rows: list[Value], channel: Value
    ) -> None:
        kernel, tile = self.kernel, self.tile
        totals = [[*map(kernel.variable, row)] for row in sums]
        with kernel.when(adds):
            earlier = tile.load(partial, tile.columns)
            for total, part in zip(
                itertools.chain(*totals), itertools.chain(*earlier), strict=True
            ):
                total.set(total.get() + part)
        channels = [channel + start for start in range(0, tile.columns, tile.lanes)]
        self.writer.write(self._results(rows), channels, [[x.get() for x in row] for row in totals])
