"""PyTorch's own table of operators, through `jit`.

`python -m tests.ops.operator_table` checks all of it. See `--help` for the options.
"""

import argparse
import collections
import itertools
import os
import random
import re
import sys
import traceback
import warnings

import torch
from torch.testing._internal import common_methods_invocations

import thunder_like
from tests.ops.comparing import assert_call_like_eager, eager_error
from tests.ops.transforming import BY_NAME
from thunder_like.runtime.segments import GraphBreakError

# The table seeds the generator inside each call of a random operator. Here that is done outside.
common_methods_invocations.wrapper_set_seed = lambda call, *args, **kwargs: call(*args, **kwargs)

TABLE = {
    entry.full_name: entry
    for entry in common_methods_invocations.op_db
    if entry.supported_dtypes("cpu")
}
_UNINITIALISED = re.compile(r"empty|resize_")
_OWN_RANDOM_STREAM = re.compile(r"dropout|bernoulli")


def samples_of(entry, dtype, count, device="cpu"):
    supported = entry.supported_dtypes(device)
    choices = [dtype] if dtype else [torch.float32, torch.int64, torch.complex64, *supported]
    if not (dtype := next((choice for choice in choices if choice in supported), None)):
        return []
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes(device)
    differentiable &= dtype.is_floating_point or dtype.is_complex
    torch.manual_seed(0)
    samples = list(entry.sample_inputs(device, dtype, requires_grad=differentiable))
    random.Random(0).shuffle(samples)
    return samples[:count]


def has_fixed_values(name, args, kwargs):
    if name.endswith("attention"):
        return not kwargs.get("dropout_p")
    if name.endswith("attention_forward"):
        return not (args[10] and kwargs["training"])
    return not (_UNINITIALISED.search(name) or _OWN_RANDOM_STREAM.search(name))


def _in_place(entry):
    method = entry.inplace_variant
    return method and (lambda x, *args, **kwargs: method(x.clone(), *args, **kwargs))


def check_entry(name, count=None, dtype=None, in_place=False, device="cpu", under=(), **options):
    """Raises if a sample differs from eager. Returns why each one was not one trace, or None."""
    entry = TABLE[name]
    function = _in_place(entry) if in_place else entry.op
    for transform in under if function else ():
        function = BY_NAME[transform](function)
    reasons = []
    for sample in samples_of(entry, dtype, count, device) if function else ():
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        if eager_error(function, args, kwargs):
            continue
        values = has_fixed_values(name, args, kwargs)
        compiled = thunder_like.jit(function, fullgraph=True, **options)
        try:
            assert_call_like_eager(compiled, function, args, kwargs, values)
            reasons.append(None)
        except GraphBreakError as error:
            reasons.append(str(error).splitlines()[0].partition("one trace: ")[2])
            compiled = thunder_like.jit(function, **options)
            assert_call_like_eager(compiled, function, args, kwargs, values)
        assert_call_like_eager(compiled, function, args, kwargs, values)
    return reasons


def check_errors(name, count=None, **options):
    """The table's bad inputs must raise what they raise in eager."""
    entry = TABLE[name]
    for case in itertools.islice(
        entry.error_inputs("cpu") if entry.error_inputs_func else (), count
    ):
        sample = case.sample_input
        args = (sample.input, *sample.args)
        raised = eager_error(thunder_like.jit(entry.op, **options), args, sample.kwargs)
        assert raised is eager_error(entry.op, args, sample.kwargs), (raised, case.error_regex)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--samples", type=int, dest="count", help="at most so many of each")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name))
    parser.add_argument("--executors", type=lambda names: names.split(","), help="as in cpu,torch")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dynamic", action="store_true", help="make sizes and numbers symbolic")
    parser.add_argument("--in-place", action="store_true", help="check the in-place variants")
    parser.add_argument("--under", nargs="+", default=(), choices=BY_NAME, help="innermost first")
    options = vars(parser.parse_args())
    variant = {name: options.pop(name) for name in ("dtype", "in_place", "device", "under")}
    os.environ.setdefault("THUNDER_LIKE_STRICT", "1")
    warnings.simplefilter("ignore")
    totals = collections.Counter()
    for name in filter(re.compile(options.pop("pattern")).search, TABLE):
        try:
            reasons = check_entry(name, **variant, **options)
            # A bad index is fatal on a GPU.
            if all(value == parser.get_default(key) for key, value in variant.items()):
                check_errors(name, **options)
        except Exception:
            totals["wrong"] += 1
            print(f"WRONG {name}: {traceback.format_exc(limit=-2)}", flush=True)
            continue
        totals["samples"] += len(reasons)
        if reason := next(filter(None, reasons), None):
            print(f"break {name}: {reason}", flush=True)
        totals["broken" if reason else "captured"] += bool(reasons)
    count = totals["captured"] + totals["broken"] + totals["wrong"]
    print(
        f"{count} operators, {totals['samples']} samples: {totals['wrong']} wrong, "
        f"{totals['captured']} ({totals['captured'] / count:.1%}) always one trace"
    )
    return bool(totals["wrong"])


if __name__ == "__main__":
    sys.exit(main())
