"""The executor that ends every chain: it runs any line with torch's own kernel."""

from thunder_like.executors.base import Executor, Pass
from thunder_like.executors.passes import FOLD_CONSTANTS
from thunder_like.ir import BoundSymbol, Symbol


class TorchExecutor(Executor):
    def __init__(self) -> None:
        super().__init__("torch")

    def passes(self) -> list[Pass]:
        return [FOLD_CONSTANTS]

    def implement(self, line: BoundSymbol) -> Symbol:
        return line.symbol
