"""The passes that serve any executor. Each executor lists those that it wants."""

from collections.abc import Callable

from thunder_like.executors.base import Pass, Phase
from thunder_like.ir import BoundSymbol
from thunder_like.transforms.optimize.attention import MaskingWish, Wish, fuse_attention
from thunder_like.transforms.optimize.freeze import fold_constants
from thunder_like.transforms.optimize.layout import prefer_channels_last
from thunder_like.transforms.optimize.normalization import recompute_norms
from thunder_like.transforms.optimize.products import improve_products

FOLD_CONSTANTS = Pass(
    "fold constants", Phase.AFTER_GRAD, lambda trace, context: fold_constants(trace, context.frozen)
)
MERGE_PRODUCTS = Pass(
    "merge products",
    Phase.AFTER_GRAD,
    lambda trace, context: improve_products(trace, context.cotangents),
    reorders=True,
)


def match_attention(is_wanted: Wish, takes_masking: MaskingWish = lambda *masking: True) -> Pass:
    """The executor must implement the lines of `ops.rules.attention.general` that it asks for."""
    return Pass(
        "match attention",
        Phase.BEFORE_GRAD,
        lambda trace, _: fuse_attention(trace, is_wanted, takes_masking),
        reorders=True,
    )


def channels_last(is_chosen: Callable[[BoundSymbol], bool], with_weights: bool = False) -> Pass:
    return Pass(
        "channels last",
        Phase.AFTER_GRAD,
        lambda trace, _: prefer_channels_last(trace, is_chosen, with_weights),
    )


def recomputed_norms(device_type: str) -> Pass:
    return Pass(
        "recompute norms", Phase.AFTER_GRAD, lambda trace, _: recompute_norms(trace, device_type)
    )
