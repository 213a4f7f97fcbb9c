"""The functional collectives of `torch.distributed`.

Torch's operators return a tensor that is still being filled, which no pass or kernel expects. So a
collective's line includes the wait for it. Like any foreign line it is never dropped, merged,
recomputed or moved past another, which keeps the processes in step.
"""

import functools
from typing import Any

import torch

from thunder_like import private_names, torch_internals
from thunder_like.ir import Symbol, Unsupported
from thunder_like.ir.proxies import map_leaves
from thunder_like.ops.recording import TracedTensor
from thunder_like.ops.registry import expansion, symbol_for

_TRACED = (
    "all_gather_into_tensor", "all_gather_into_tensor_coalesced", "all_reduce",
    "all_reduce_coalesced", "all_to_all_single", "broadcast", "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
)  # fmt: skip

_symbols: set[Symbol] = set()


def _run_and_wait(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return map_leaves(torch_internals.WAIT.default, operator(*args, **kwargs))


def waited(x: Any) -> Any:
    """What waiting for a tensor gives in a trace."""
    origin = x.alias.origin if type(x) is TracedTensor else None
    if origin is None or origin.symbol not in _symbols:
        raise Unsupported("it waits for a collective that began outside the trace")
    return x


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise Unsupported("a point-to-point transfer is left in flight")


def _register(operators: Any) -> None:
    for name in _TRACED:
        operator = private_names.find(f"ops._c10d_functional.{name}", f"tracing `{name}`")
        symbol = symbol_for(operator.default)
        symbol.name = f"collectives.{name}"
        symbol.function = functools.partial(_run_and_wait, symbol.operator)
        _symbols.add(symbol)
    expansion(symbol_for(torch_internals.WAIT.default))(waited)
    for name in ("isend", "irecv", "batch_p2p_ops"):
        if hasattr(operators, name):
            expansion(symbol_for(getattr(operators, name).default))(_refuse)


if torch.distributed.is_available():
    _register(torch_internals.COLLECTIVES)
