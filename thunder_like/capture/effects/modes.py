"""Torch's modes, such as grad mode and autocast, as the segment has set them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.guards.misses import Change, Miss
from thunder_like.capture.guards.prologue import Guards, Source
from thunder_like.capture.stops import natively

# Each setter with its getter, which takes the same arguments but the last.
SETTINGS: dict[Any, Callable[..., Any]] = {
    torch_internals.set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
    **torch_internals.ATTENTION_SWITCHES,
}


def _modes() -> dict[str, Any]:
    devices = ("cpu", "cuda")
    return {
        "grad mode": torch.is_grad_enabled(),
        **{f"autocast on {name}": torch.is_autocast_enabled(name) for name in devices},
        **{f"the dtype of autocast on {name}": torch.get_autocast_dtype(name) for name in devices},
        "the default dtype": torch.get_default_dtype(),
        "the number of threads": torch.get_num_threads(),
        "determinism": torch.are_deterministic_algorithms_enabled(),
    }


class Modes:
    """Torch calls must be recorded under the modes that the program sets, so those are really set.

    They are put back when tracing ends, and the segment sets them again after it has run.
    """

    def __init__(self, guards: Guards) -> None:
        self._originals: dict[tuple[Any, ...], Any] = {}
        self._guards, self._attention = guards, torch_internals.attention_settings()
        self.nesting = 0
        self.variables: dict[Any, Any] = {}  # context variables, with the token that set each
        before = _modes()

        def describe(names: dict[str, Any]) -> Miss:
            changes = [
                f"{k} was {before[k]}, and is now {v}"
                for k, v in _modes().items()
                if v != before[k]
            ]
            return Miss((*changes, "a global setting of torch's has changed")[0], Change.MODE)

        check = guards.constant(torch_internals.GlobalStateGuard().check, "modes_are_as_traced")
        guards.forbid(f"not {check}()", describe)
        level = f"{guards.constant(torch_internals.forward_ad)}.{torch_internals.FORWARD_AD_LEVEL}"
        guards.forbid(f"{level} >= 0", "forward-mode differentiation is on")
        if modes := torch_internals.function_modes():
            getter = guards.constant(torch_internals.function_modes)
            guards.require_equal(Source(f"{getter}()", "the default device"), modes)

    def guard_attention(self) -> None:
        """Few programs depend on these switches, so they are guarded on demand."""
        getter = self._guards.constant(torch_internals.attention_settings)
        source = Source(f"{getter}()", "the choice of attention kernels")
        self._guards.require_equal(source, self._attention)

    def get(self, getter: Any, args: tuple[Any, ...]) -> Any:
        if getter in torch_internals.ATTENTION_SWITCHES.values():
            self.guard_attention()
        return natively(getter, *args)

    def set(self, setter: Any, args: tuple[Any, ...]) -> Any:
        """Return the previous value."""
        before = self.get(SETTINGS[setter], args[:-1])
        natively(setter, *args)
        # It would hand out casts to the previous dtype, or in torch 2.10 casts with no history.
        if setter in (torch.set_autocast_dtype, torch_internals.set_grad_enabled):
            torch.clear_autocast_cache()
        self._originals.setdefault((setter, *args[:-1]), before)
        return before

    def remember(self) -> None:
        """Before torch itself changes modes, and then calls traced code that may set them."""
        grad = (torch_internals.set_grad_enabled,)
        for setter, *args in (grad, *((torch.set_autocast_enabled, x) for x in ("cpu", "cuda"))):
            self._originals.setdefault((setter, *args), SETTINGS[setter](*args))

    def changes(self) -> list[tuple[Any, ...]]:
        """The calls that lead from the original modes to the program's."""
        return [
            (setter, *args, now)
            for (setter, *args), before in self._originals.items()
            if (now := SETTINGS[setter](*args)) != before
        ]

    def restore(self) -> list[tuple[Any, ...]]:
        """Return the calls that would undo this."""
        calls = self.changes()
        for setter, *args, _ in calls:
            setter(*args, self._originals[setter, *args])
        self._originals.clear()
        step = torch.autocast_increment_nesting if self.nesting > 0 else _leave_autocast
        return calls + [(step,)] * abs(self.nesting)


def _leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()
