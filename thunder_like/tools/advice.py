"""The way out of each kind of break, recompilation and native run, found by its wording."""

import re

_REPORT = "`minify(f, *args)` writes a script that shows the fault; please report it."

# In each table the first pattern that a reason matches gives the advice.
BREAKS = {
    r"^bool\(\) needs": "Select with `torch.where`, or branch on a Python value or a size.",
    r"needs a tensor's values|returns a Python value|is used as an index": (
        "Keep the value as a tensor, or return it and read it after the call."
    ),
    r"depends on the (mask's )?values": (
        "Keep the size fixed: use `torch.where` or `masked_fill`, or pad to a known length."
    ),
    r"\b(print|write|warn|log\w*|_log)\b.* nativ": "Return the values, and show them afterwards.",
    r"^(numpy|__array__) needs": "Use the torch function that does the same.",
    r"^(backward|\w*grad\w*) (needs|runs)": "Call it outside; the backward is compiled anyway.",
    r"needs a real tensor": "Do this before or after the jitted call.",
    r"is native code|runs natively": (
        "Call it outside and pass its result in. A function of tensors can also be registered "
        "with `torch.library.custom_op`, with a fake kernel."
    ),
    r"is a subclass|sparse": "Pass a plain, dense tensor, or jit the parts that get one.",
    r"shares? memory|reads the memory that it writes": "Clone the tensor before writing to it.",
    r"is raised| raised \w+": "Check whether the call raises without `jit` too.",
    r" uses \w+\(\)": "All that it calls runs natively too. Jit those functions or modules.",
    r"trace has reached": "Jit the body of the loop, and leave the loop outside.",
    r"uses no tensors": "Nothing is lost: CPython runs such code faster than a tracer would.",
    r"a class is defined": "Define the class outside the jitted function.",
    "": "Move this line out of the jitted function, if the call is too slow with it.",
}
RECOMPILATIONS = {
    r"no longer holds": "Each side of the condition is compiled once. Pad inputs to keep to one.",
    r"dtype|device|type of": "Give it the same type on every call.",
    r"grad mode|requires_grad|training|autocast|inference": (
        "Expected once for each mode; both versions are kept."
    ),
    r"shape|size": (
        "Changing sizes become symbolic, except 0 and 1, unless `dynamic=False`. "
        "`mark_dynamic` or `dynamic=True` saves this compilation."
    ),
    r"stride": "Give it the same layout on every call, for example with `.contiguous()`.",
    r"was -?\d.*, and is now -?\d": (
        "Changing numbers become symbolic where the code allows, unless `dynamic=False`. "
        "`dynamic=True`, or passing a tensor, saves this compilation."
    ),
    r"another object|hook": "Make it once, before the first call, and reuse it.",
    "": "Both versions are kept. If it takes many values, compute with it outside the call.",
}
FALLBACKS = {"": f"The next executor runs these lines. {_REPORT}"}
NATIVE_RUNS = {
    r"was compiled \d+ times": "Stop that value from changing: see the recompilations.",
    r"is active": "Make the call outside that mode or transform.",
    r"version of Python": "Use a version of Python that the README lists.",
    "": _REPORT,
}


def way_out(table: dict[str, str], reason: str) -> str:
    return next(advice for pattern, advice in table.items() if re.search(pattern, reason))
