"""Draws NumPy programs, and compares all that a caller can see of them with NumPy's own."""

import itertools
import random
import warnings

import numpy as np

DTYPES = ("float64", "float32", "int64", "int32", "int8", "uint8", "bool")
# In a statement, each of A and B is an array, and the other capitals are drawn from these.
CHOICES = {
    "N": ("2", "-3", "0", "0.5", "300", "True", "np.float32(1.5)", "np.int8(3)", "np.float64(2)"),
    "X": ("0", "-1", "1"),
    "Y": ("None", "0", "-1", "(0, -1)", "()"),
    "M": ("'full'", "'same'", "'valid'"),
    "K": ("True", "False"),
    "D": tuple(f"np.{name}" for name in DTYPES if name != "uint8"),
    "O": ("+", "-", "*", "/", "//", "%", "&", "|", "^"),
    "C": ("<", "<=", "==", "!=", ">"),
    "U": ("abs", "negative", "sign", "square", "floor", "rint", "isnan", "logical_not", "signbit"),
    "F": ("sqrt", "exp", "log1p", "tanh", "sin", "arctan"),
    "P": ("maximum", "minimum", "add", "logical_and", "copysign", "fmax", "subtract"),
    "R": ("sum", "prod", "mean", "max", "min", "any", "all"),
    "I": (
        "0", "-1", "1:", ":-1", "::2", "None", "..., 0", ":, None", "1, ...", "[0, 1, 0]", "::-1",
        ":, 1::-1", "0, :, [1, 0]", "[0, 1], [1, 0]", ":, [0, -1]", "np.array([1, 1])", "0, 1",
        "(B > 0) * 1", "(B > 0).any() * 1", "..., None, :", "()", "2:2",
        "np.array([True, False, True])", "..., [False, True, True]",
    ),
}  # fmt: skip
EXPRESSIONS = (
    "A O B", "A O B", "A O N", "N O A", "A C B", "A C N", "np.U(A)", "np.P(A, B)", "np.P(A, N)",
    "np.F(A).round(2)", "-A", "~A", "A ** 2", "A >> 1", "divmod(A, B)[1]", "A + [1, 2, 3]",
    "np.R(A, axis=Y, keepdims=K)", "A.R(Y)", "A.var(X, ddof=1)", "np.std(A, keepdims=K)",
    "A.argmax(X)", "np.argmin(A)", "A.cumsum(X)", "np.cumprod(A)", "np.median(A, axis=X)",
    "np.linalg.norm(A, axis=X)", "np.count_nonzero(A, axis=X)", "np.nansum(A)", "np.ptp(A, Y)",
    "np.sort(A, X)", "A.argsort(X, kind='stable')", "A[I]", "A[I]", "A[I]", "A.T", "A.reshape(-1)",
    "A.ravel()", "A.flatten()", "A.reshape(1, -1).squeeze()", "np.expand_dims(A, X)", "A.copy()",
    "np.copy(A)", "A.swapaxes(0, -1)", "np.moveaxis(A, 0, -1)", "np.ascontiguousarray(A)",
    "np.asarray(A)", "np.array(A)", "np.array([A, B])", "(A > 0).astype(D)", "A.astype(float)",
    "np.concatenate([A, B], X)", "np.stack((A, B), axis=X)", "np.vstack([A, B])",
    "np.hstack([A, B])", "np.where(A > 0, B, N)", "np.where(A, A, B)", "np.clip(A, -1, N)",
    "A.clip(B, None)", "A @ B", "A @ B.T", "np.dot(A, B)", "np.outer(A, B)",
    "np.einsum('...i,...i->...', A, B)", "np.einsum('ij->ji', A)", "np.tensordot(A, B, 1)",
    "np.zeros_like(A)", "np.full_like(A, N)", "np.ones(A.shape, A.dtype) + A",
    "np.arange(A.size).reshape(A.shape) * A", "np.tile(A, 2)", "np.repeat(A, 2, X)",
    "np.roll(A, 1, X)", "np.flip(A) + 0", "np.diff(A, axis=X)", "np.tril(A)", "np.pad(A, (1, 2))",
    "np.pad(A, 1, 'edge')", "np.diag(A) * 1", "np.trace(A)", "np.take(A, [1, 0], X)",
    "np.array_split(A, 2)[1]", "np.meshgrid(A, B)[0]", "np.broadcast_to(A, (2, *A.shape)) + 1",
    "np.take_along_axis(A, (A > 0) * 1, X)", "np.append(A, B)", "np.zeros(A.shape)",
    "np.cross(A, B)", "np.isclose(A, B)", "np.convolve(A.ravel(), B.ravel(), M)",
    "np.zeros((3, 3), order='F')", "np.arange(18.0).reshape(2, 3, 3)", "np.ones((3, 3))",
    "np.nanmax(A, X)", "A.reshape(-1, 3, order='F')",
)  # fmt: skip
WRITES = (
    "A O= B", "A O= N", "A[I] = N", "A[I] = B", "A[I] O= N", "A[I] = A[I]", "A[A > 0] = N",
    "A.fill(N)", "np.P(A, B, out=A)", "A[1:] += A[:-1]", "A.sort()", "np.fill_diagonal(A, N)",
)  # fmt: skip
INPUTS = 4


def inputs(seed, values_seed=0):
    """Quarters are exact in floats, so that rounding seldom tips a comparison."""
    draw, values = random.Random(seed), np.random.default_rng([seed, values_seed])
    arrays = []
    for _ in range(INPUTS):
        shape = draw.choice([(3,), (3, 3), (2, 3), (2, 3, 3), (3, 1), ()])
        dtype = np.dtype(draw.choice(DTYPES))
        whole = values.integers(-8, 9, (*shape, 2))
        array = whole / 4 if dtype.kind == "f" else whole > 0 if dtype.kind == "b" else whole
        arrays.append(array.astype(dtype)[..., 0])
        if order := draw.choice(["C", "C", "F", ""]):
            arrays[-1] = arrays[-1].copy(order)
    return arrays


def _filled_in(template, names, draw):
    for _ in range(2):  # a choice may hold an array
        words = ["".join(x) for _, x in itertools.groupby(template, str.isidentifier)]
        options = CHOICES | {"A": [draw.choice(names)], "B": names}
        template = "".join(draw.choice(options.get(word, [word])) for word in words)
    return template


def program(seed, length=8):
    """The source of a function that NumPy runs without an error."""
    draw, lines = random.Random(seed), []
    names = [f"v{index}" for index in range(INPUTS)]
    header = f"def function({', '.join(names)}):\n"
    while True:
        is_write, name = draw.random() < 0.25, f"v{len(names)}"
        line = _filled_in(draw.choice(WRITES if is_write else EXPRESSIONS), names, draw)
        line, visible = (line, names) if is_write else (f"{name} = {line}", [*names, name])
        source = header + "".join(
            f"    {x}\n" for x in [*lines, line, f"return {', '.join(visible)}"]
        )
        try:
            with (
                warnings.catch_warnings(action="error"),
                np.errstate(all="ignore", invalid="raise"),
            ):
                results = define(source)(*inputs(seed))
        except Exception:
            continue
        if all(x.size < 200 and x.dtype.name in DTYPES for x in results):
            lines, names = [*lines, line], visible
            if len(lines) == length:
                return source


def define(source):
    namespace = {"np": np}
    exec(source, namespace)
    return namespace["function"]


def assert_same_arrays(got, want):
    """Types, dtypes, values and layouts, and which are one object or share memory."""
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        where = f"result {index}"
        assert (type(ours), np.shape(ours)) == (type(theirs), np.shape(theirs)), where
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype, where
        if np.asarray(theirs).dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=where)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=where)
    assert _memory(got) == _memory(want)


def _memory(values):
    arrays = {index: x for index, x in enumerate(values) if type(x) is np.ndarray and x.size}
    layouts = {
        index: (x.flags.writeable, [s for s, n in zip(x.strides, x.shape, strict=True) if n > 1])
        for index, x in arrays.items()
    }
    sharing = {
        (first, second): x is y
        for (first, x), (second, y) in itertools.combinations(arrays.items(), 2)
        if np.shares_memory(x, y)
    }
    return layouts, sharing
