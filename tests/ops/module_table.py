"""PyTorch's own table of modules, through `jit`, with sequences and batches of realistic lengths.

`python -m tests.ops.module_table` checks all of it. See `--help` for the options.
"""

import argparse
import copy
import os
import random
import re
import sys
import traceback
import warnings

import torch
from torch.testing._internal.common_modules import module_db

import thunder_like
from tests.ops.comparing import assert_call_like_eager, eager_error, tensors
from tests.ops.varying import with_sizes

TABLE = {entry.formatted_name: entry for entry in module_db}
# Odd, so that vectors and tiles leave a remainder.
_LENGTHS = (37, 19, 23, 29, 21)
_MOST_ELEMENTS = 300_000


def samples_of(name, count=None):
    """Modules, each with a call that it takes, in training and for inference."""
    entry, found = TABLE[name], []
    torch.manual_seed(0)
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        for sample in entry.module_inputs_func(entry, "cpu", torch.float32, True, training):
            made, given = sample.constructor_input, sample.forward_input
            module = entry.module_cls(*made.args, **made.kwargs).float().train(training)
            # This also gives a lazy module its parameters.
            if not eager_error(module, given.args, given.kwargs):
                found.append((module, (given.args, given.kwargs)))
    random.Random(0).shuffle(found)
    return found[:count]


def has_fixed_values(module):
    """Dropout draws from another stream than eager's."""
    chances = [
        part.p if "Dropout" in type(part).__name__ else getattr(part, "dropout", 0)
        for part in module.modules()
    ]
    return not (module.training and any(isinstance(p, float) and p for p in chances))


def _lengthened(module, call):
    """Each size that the module does not fix is made longer: in one dimension, or else in all."""
    for dim, length in zip(range(tensors(call)[0].ndim), _LENGTHS, strict=False):
        size = tensors(call)[0].shape[dim]
        for only in (dim, None) if 0 < size < min(_LENGTHS) else ():
            longer = with_sizes(module, call, {size: length}, only)
            if longer and all(x.numel() <= _MOST_ELEMENTS for x in tensors(longer)):
                call = longer
                break
    return call


def check_entry(name, count=None, **options):
    """Raises if results, gradients or buffers differ. Returns whether each sample is one trace."""
    whole = []
    for module, call in samples_of(name, count):
        if not has_fixed_values(module):
            for part in module.modules():
                for attribute in ("p", "dropout"):
                    if isinstance(getattr(part, attribute, None), float):
                        setattr(part, attribute, 0.0)
        call = _lengthened(module, call)
        compiled = thunder_like.jit(copy.deepcopy(module), **options)
        for _ in range(2):
            assert_call_like_eager(compiled, module, *call, state=True)
        whole.append(is_whole(compiled))
    return whole


def is_whole(compiled):
    """Whether its latest call was one trace."""
    return [segment.stop for segment in compiled._jit_compiler.latest] == [None]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--samples", type=int, dest="count", help="at most so many of each")
    options = parser.parse_args()
    os.environ.setdefault("THUNDER_LIKE_STRICT", "1")
    warnings.simplefilter("ignore")
    wrong = 0
    for name in filter(re.compile(options.pattern).search, TABLE):
        try:
            whole = check_entry(name, options.count)
            print(f"right {name}: {sum(whole)} of {len(whole)} samples are one trace", flush=True)
        except Exception:
            wrong += 1
            print(f"WRONG {name}: {traceback.format_exc(limit=-2)}", flush=True)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
