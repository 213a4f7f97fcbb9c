"""The parts of torch that are native code, and that tracing must see into."""

from typing import Any


def call_or_give_up(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        give_up(error)


def give_up(error: BaseException) -> None:
    raise error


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
