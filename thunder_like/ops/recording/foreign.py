"""Operators that are not ATen's, such as those made with `torch.library`."""

import functools
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import Symbol, Tag, TensorProxy
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.ops import structure
from thunder_like.ops.inference import infer_with_meta_kernel
from thunder_like.ops.registry import bind


def _run_expect(x: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if x.shape != shape or x.dtype != dtype:
        raise RuntimeError(
            f"an operator gave {x.dtype} {list(x.shape)}, but its fake kernel {dtype} {list(shape)}"
        )


# Generated kernels trust the shapes in a trace, and a fake kernel's may be mistaken.
expect = Symbol("prims.expect", _run_expect, lambda *args: None, tags=Tag.EFFECT | Tag.MAY_RAISE)


def written_names(operator: Any) -> list[str]:
    arguments = torch_internals.schema(operator).arguments
    return [a.name for a in arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def on_copies(operator: Any) -> Symbol:
    """Returns a mutating operator's results, and then the new values of what it writes."""
    names = written_names(operator)

    def infer(*args: Any, **kwargs: Any) -> tuple[Any, list[TensorProxy]]:
        named = dict(bind(operator, args, kwargs))
        returns = torch_internals.schema(operator).returns
        results = infer_with_meta_kernel(operator, *args, **kwargs) if returns else None
        written = [x for x in leaves([named[name] for name in names]) if x is not None]
        return results, [x.fresh(strides=x.strides) for x in written]

    def run(*args: Any, **kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
        named = dict(bind(operator, args, kwargs))
        for name in names:
            named[name] = map_leaves(_copied, named[name])
        results = operator(**named)
        return results, [x for x in leaves([named[name] for name in names]) if x is not None]

    name = str(operator).removesuffix(".default").replace(".", "_")
    return Symbol(f"on_copies.{name}", run, infer, tags=Tag.RANDOM | Tag.MAY_RAISE)


def _copied(x: torch.Tensor | None) -> torch.Tensor | None:
    return None if x is None else structure.copy_span(x)
