"""Operators that torch's composites choose only on a GPU."""

import functools
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import TensorProxy, Unsupported
from thunder_like.ir.proxies import map_leaves
from thunder_like.ops.inference import CPU, RETURNING_SIZES, infer_with_meta_kernel
from thunder_like.ops.recording import unwrap, wrap
from thunder_like.ops.registry import aten, bind, expansion, gradient, shape_rule

_FLASH = aten._scaled_dot_product_flash_attention.default
_CUDNN = aten._scaled_dot_product_cudnn_attention.default
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
RETURNING_SIZES.update(symbol.operator for symbol in (_FLASH, _CUDNN))


@expansion(aten.miopen_batch_norm.default)
def _batch_norm(*args: Any) -> Any:
    """The libraries' batch norms write the running statistics, which their schemas do not say."""
    return torch.ops.aten.native_batch_norm.default(*args)


@expansion(aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(x: torch.Tensor, *rest: Any) -> Any:
    return *_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


@expansion(aten._cudnn_rnn.default, aten.miopen_rnn.default)
def _recurrence(*args: Any) -> Any:
    raise Unsupported("a recurrent layer on a GPU keeps state that its schema does not show")


def _attention(
    symbol: Any, query: torch.Tensor, key: torch.Tensor, *rest: Any, **options: Any
) -> Any:
    """Two of the results are the lengths of the sequences, which the operands tell too."""
    operands, options = map_leaves(unwrap, ((query, key, *rest), options))
    with torch_internals.without_current_modes():  # or the meta kernel would be recorded
        results = symbol(*operands, **options)
    tensors = map_leaves(lambda x: x and wrap(x), results)
    return *tensors[:4], query.size(2), key.size(2), *tensors[6:]


expansion(_FLASH)(functools.partial(_attention, _FLASH))


@expansion(_CUDNN)
def _cudnn_attention(*args: Any, **options: Any) -> Any:
    """Unless it is asked for its statistics, it leaves out a result that its meta kernel has."""
    return _attention(_CUDNN, *args[:4], True, *args[5:], **options)


@shape_rule(_EFFICIENT, tags=_EFFICIENT.tags)
def _infer_efficient(*args: Any, **options: Any) -> Any:
    """Its random state stays on the host, which its meta kernel does not say."""
    *results, seed, offset = infer_with_meta_kernel(_EFFICIENT.operator, *args, **options)
    return *results, *(TensorProxy(x.shape, x.dtype, CPU) for x in (seed, offset))


def _backward(forward: Any, backward: Any) -> None:
    """The backward's parameters are named after the forward's arguments and results."""

    @gradient(forward)
    def rule(needs: Any, cotangents: Any, results: Any, *args: Any, **options: Any) -> Any:
        if cotangents[0] is None:
            return ()
        query: TensorProxy = args[0]
        known = dict(bind(forward.operator, args, options))
        known |= {"grad_out": cotangents[0], "max_q": query.shape[2], "max_k": args[1].shape[2]}
        known |= zip(("out", "logsumexp", "cum_seq_q", "cum_seq_k"), results, strict=False)
        known |= zip(("philox_seed", "philox_offset"), results[6:], strict=False)
        *positional, scale = (known[name] for name, _ in bind(backward.operator, (), {}))
        return backward(*positional, scale=scale)


_backward(_FLASH, aten._scaled_dot_product_flash_attention_backward.default)
_backward(_CUDNN, aten._scaled_dot_product_cudnn_attention_backward.default)
