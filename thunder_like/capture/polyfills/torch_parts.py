"""The parts of torch that are native code, and that tracing must see into."""

from typing import Any

import torch


def call_or_give_up(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        give_up(error)


def give_up(error: BaseException) -> None:
    raise error


def call_on_subclasses(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def access_on_subclass(tensor: Any, name: str, *value: Any) -> Any:
    return (setattr if value else getattr)(tensor, name, *value)


class FunctionContext:
    """The `ctx` of an autograd function that is traced."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.materializes = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward-mode differentiation is never traced."""

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes = value


def group_tensors(lists: Any, with_indices: bool = False) -> Any:
    groups: dict[Any, Any] = {}
    for position, first in enumerate(lists[0]):
        key = first.device, first.dtype
        members, indices = groups.setdefault(key, ([[] for _ in lists], []))
        for group, tensors in zip(members, lists, strict=True):
            group += tensors[position : position + 1]
        indices += [position] * with_indices
    return groups


def encode(
    forward: Any, encoder: Any, /, src: Any, mask: Any = None, src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> Any:  # fmt: skip
    """`TransformerEncoder.forward`, which gives other values if it knows that it is compiled.

    In inference, eager drops padding that is all at the ends of its rows, and puts zeros there.
    """
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _may_drop_padding(encoder, src):
        return forward(encoder, src, mask, padding, is_causal)
    for layer in encoder.layers:
        src = layer(src, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=padding)
    is_padding = padding.bool()
    is_at_the_ends = (is_padding[:, 1:] >= is_padding[:, :-1]).all()
    src = src.masked_fill((is_padding & is_at_the_ends)[..., None], 0)
    return src if encoder.norm is None else encoder.norm(src)


def _may_drop_padding(encoder: Any, source: Any) -> bool:
    first = encoder.layers[0]
    if first.training or source.ndim != 3 or torch.is_autocast_enabled():
        return False
    is_wanted = getattr(encoder, "use_nested_tensor", False) and getattr(
        encoder, "mask_check", True
    )
    if not (is_wanted and torch.backends.mha.get_fastpath_enabled()):
        return False
    return not torch.is_grad_enabled() or not any(
        x.requires_grad for x in (source, *first.parameters())
    )
