"""Calls each of PyTorch's operators and modules with sizes and numbers that keep changing.

`python -m tests.ops.recompilation` reports those that compile again and again, and those that
settle only by leaving the trace. Each call is also compared with eager.
"""

import argparse
import collections
import copy
import os
import re
import sys
import traceback
import warnings

import thunder_like
from tests.ops import module_table, operator_table
from tests.ops.comparing import assert_call_like_eager, eager_error, tensors
from tests.ops.varying import CALLS, changing_numbers, changing_sizes
from thunder_like.ir.proxies import leaves

MOST_COMPILATIONS = 4
# A changed number turns dropout on or is no mode at all, or larger sizes overflow.
_UNCOMPARED = {
    "nn.functional.scaled_dot_product_attention", "nn.functional.multi_head_attention_forward",
    "grid_sampler_2d", "masked.prod",
}  # fmt: skip
NAMES = [*operator_table.TABLE, *module_table.TABLE]


def _richness(call):
    """Samples with many numbers and many sizes above 1 have the most that can change."""
    numbers = sum(type(x) in (int, float) for x in leaves(call))
    is_empty = any(x.numel() == 0 for x in tensors(call))
    return not is_empty, numbers + sum(min(sum(n > 1 for n in x.shape), 2) for x in tensors(call))


def _operator_series(name, count):
    entry = operator_table.TABLE[name]
    samples = operator_table.samples_of(entry, None, 40)
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    calls = [call for call in calls if not eager_error(entry.op, *call)]
    for call in sorted(calls, key=_richness, reverse=True)[:count]:
        values = operator_table.has_fixed_values(name, *call)
        for label, series in (*changing_sizes(entry.op, call), *changing_numbers(entry.op, call)):
            yield label, entry.op, entry.op, series, values and name not in _UNCOMPARED


def _scheduling(module, attribute):
    def call(number, args, kwargs):
        setattr(module, attribute, number)
        return module(*args, **kwargs)

    return call


def _module_series(name, count):
    samples = module_table.samples_of(name, 20)
    for module, call in sorted(samples, key=lambda pair: _richness(pair[1]), reverse=True)[:count]:
        values, twin = module_table.has_fixed_values(module), copy.deepcopy(module)
        for label, series in changing_sizes(copy.deepcopy(module), call):
            yield label, twin, module, series, values
        for attribute, number in list(vars(module).items()):
            if type(number) is float and number:
                series = [((number * (1 - step / 16), *call), {}) for step in range(CALLS)]
                pair = (_scheduling(copy.deepcopy(module), attribute) for _ in range(2))
                if not eager_error(_scheduling(copy.deepcopy(module), attribute), *series[-1]):
                    yield attribute, *pair, series, values


def check_entry(name, count=1, **options):
    """For each series of calls: "whole", "broken" if it settles with a new break, or "endless"."""
    verdicts = []
    found = (_operator_series if name in operator_table.TABLE else _module_series)(name, count)
    for label, function, reference, series, values in found:
        compiled, whole, counts = thunder_like.jit(function, **options), [], []
        for call in series:
            assert_call_like_eager(compiled, reference, *call, values)
            whole.append(module_table.is_whole(compiled))
            counts.append(thunder_like.cache_misses(compiled))
        # A few more may come from crossing a bound, as when a slice becomes empty.
        if counts[-1] > MOST_COMPILATIONS and counts[-1] - counts[-3] == 2:
            verdicts.append((label, "endless"))
        else:
            verdicts.append((label, "broken" if whole[0] and not whole[-1] else "whole"))
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--samples", type=int, dest="count", default=1, help="so many of each")
    parser.add_argument("--executors", type=lambda names: names.split(","), help="as in cpu,torch")
    options = vars(parser.parse_args())
    os.environ.setdefault("THUNDER_LIKE_STRICT", "1")
    warnings.simplefilter("ignore")
    totals = collections.Counter()
    for name in filter(re.compile(options.pop("pattern")).search, NAMES):
        try:
            verdicts = check_entry(name, **options)
        except Exception:
            totals["wrong"] += 1
            print(f"WRONG {name}: {traceback.format_exc(limit=-2)}", flush=True)
            continue
        found = {verdict for _, verdict in verdicts}
        worst = next((x for x in ("endless", "broken", "whole") if x in found), "unvaried")
        totals[worst] += 1
        print(worst, name, *(f"[{label}]" for label, x in verdicts if x != "whole"), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in totals.items()))
    return bool(totals["wrong"] or totals["endless"])


if __name__ == "__main__":
    sys.exit(main())
