"""Makes a model's weights smaller. The result is a plain module, which runs in eager too."""

import copy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

Model = TypeVar("Model", bound=nn.Module)

_GROUPS = (32, 16)  # how many 4-bit weights share a scale: the first that divides a row
# The code that a group's largest weight is given. Clipping it a little may suit the others better.
_EXTREME_CODES = (-8.0, -7.0, -7.5, -8.5, -9.0, 7.0)
_CHUNK_ELEMENTS = 1 << 18  # rounded at once, so that their float32 copies stay in the caches


def quantize(model: Model, bits: int = 8, *, embedding_bits: int | None = None) -> Model:
    """Return a copy of `model` whose linear layers and embeddings keep `bits` bits for a weight.

    With 8 bits, each row of a weight has one scale. With 4, each group of 32 weights has one.
    `embedding_bits` overrides `bits` for embeddings, and for the layers that are tied to them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize takes a torch.nn.Module, not a {type(model).__name__}")
    embedding_bits = bits if embedding_bits is None else embedding_bits
    for name, count in (("bits", bits), ("embedding_bits", embedding_bits)):
        if type(count) is not int or count not in (4, 8):
            raise ValueError(f"{name} must be 8 or 4, not {count!r}")
    layers = {name: layer for name, layer in model.named_modules() if _kind_for(layer)}
    # The wide weights are not copied, so the model needs little more memory than it has.
    wide: dict[int, Any] = {id(layer.weight): layer.weight for layer in layers.values()}
    tables = {id(layer.weight) for layer in layers.values() if type(layer) is nn.Embedding}
    result, stored = copy.deepcopy(model, dict(wide)), {}
    for name in layers:
        layer: Any = result.get_submodule(name)
        kind, weight, is_transposed = _kind_for(layer), layer.weight, _is_transposed(layer)
        key = id(weight), is_transposed  # tied weights stay tied
        if key not in stored:
            count = embedding_bits if id(weight) in tables else bits
            stored[key] = _narrowed(weight.T if is_transposed else weight, count, name)
        if is_transposed:
            layer.in_features, layer.out_features = weight.shape
        del layer.weight
        layer.__class__ = kind  # so its hooks and attributes stay
        layer.register_buffer("codes", stored[key][0])
        layer.register_buffer("scales", stored[key][1])
    copies: dict[int, Any] = {}
    for module in result.modules():  # other kinds of layer may be tied to those weights
        for name, weight in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
            if id(weight) in wide:
                setattr(module, name, copy.deepcopy(weight, copies))
    return result


class _Quantized(nn.Module):
    codes: torch.Tensor
    scales: torch.Tensor

    @property
    def bits(self) -> int:
        return 8 if self.codes.dtype == torch.int8 else 4

    @property
    def weight(self) -> Any:
        """Computed each time that it is read."""
        return _widened(self.codes, self.scales)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}"

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Torch would cast codes of the other width, if their shapes happened to fit."""
        codes = state.get(f"{prefix}codes", self.codes)
        if codes.dtype != self.codes.dtype:
            raise RuntimeError(f"{prefix}codes was not saved with bits={self.bits}")
        super()._load_from_state_dict(state, prefix, *rest)


class QuantizedLinear(_Quantized, nn.Linear):  # type: ignore[override]
    """What `quantize` makes of a linear layer."""


class QuantizedEmbedding(_Quantized, nn.Embedding):  # type: ignore[override]
    """What `quantize` makes of an embedding."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _widened(F.embedding(input, self.codes), F.embedding(input, self.scales))


def _kind_for(layer: nn.Module) -> type[_Quantized] | None:
    """None for a layer that stays as it is, since it may do anything with its weight."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or not weight.numel():
        return None
    if type(layer) is nn.Embedding:
        return QuantizedEmbedding if layer.max_norm is None else None
    plain = nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear
    return QuantizedLinear if type(layer) in plain or _is_transposed(layer) else None


def _is_transposed(layer: nn.Module) -> bool:
    """Hugging Face's GPT-2 has a linear layer of its own."""
    kind = type(layer)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _widened(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if codes.dtype == torch.int8:
        return codes.to(scales.dtype) * scales
    halves = torch.stack([codes & 15, codes >> 4], -1).to(scales.dtype) - 8
    groups = halves.flatten(-2).unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.unsqueeze(-1)).flatten(-2)


@torch.no_grad()
def _narrowed(weight: torch.Tensor, bits: int, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = weight.shape
    group = next((n for n in _GROUPS if bits == 4 and width % n == 0), None)
    dtype, size = (torch.uint8, width // 2) if group else (torch.int8, width)
    codes = weight.new_empty((rows, size), dtype=dtype)
    scales = weight.new_empty((rows, width // (group or width)))
    step = max(_CHUNK_ELEMENTS // width, 1)
    for start in range(0, 0 if weight.is_meta else rows, step):
        part = slice(start, start + step)
        values = weight[part].float()
        if not values.isfinite().all():
            raise ValueError(f"cannot quantize {name or 'the model'}: its weight is not finite")
        rounding = _in_four_bits if group else _in_eight_bits
        codes[part], scales[part] = rounding(
            values.unflatten(1, (scales.shape[1], -1)), weight.dtype
        )
    return codes, scales


def _rounded(groups: torch.Tensor, scales: torch.Tensor, least: int, most: int) -> torch.Tensor:
    return (groups / scales).nan_to_num_(0).round_().clamp_(least, most)


def _in_eight_bits(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    scales = (groups.abs().amax(-1, keepdim=True) / 127).to(dtype)
    return _rounded(groups, scales, -127, 127).flatten(1), scales.flatten(1)


def _in_four_bits(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group gets the scale that leaves the least squared error, of a few that are tried."""
    extremes = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    best, most_explained = torch.zeros_like(extremes), torch.zeros_like(extremes)
    for code in _EXTREME_CODES:
        codes = _rounded(groups, extremes / code, -8, 7)
        overlap = (codes * groups).sum(-1, keepdim=True)
        fitted = overlap / codes.square().sum(-1, keepdim=True)
        is_better = fitted * overlap > most_explained
        best = fitted.where(is_better, best)
        most_explained = (fitted * overlap).where(is_better, most_explained)
    scales = best.to(dtype)
    low, high = (_rounded(groups, scales, -8, 7) + 8).view(len(groups), -1, 2).unbind(-1)
    return low + 16 * high, scales.flatten(1)
