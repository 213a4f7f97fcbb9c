"""Python that makes a chain of executors again in another process."""

import ast
import inspect
import linecache
import pickle
import symtable
import sys
import textwrap
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thunder_like.executors.base import Executor
from thunder_like.executors.operators import OperatorExecutor
from thunder_like.executors.selection import name_if_built_in
from thunder_like.ir import Symbol

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def options_source(options: dict[str, Any]) -> tuple[list[str], list[str], str]:
    """Return the imports and definitions that they need, and the options as keyword arguments."""
    writer = _Writer()
    arguments = ", ".join(f"{name}={writer.value(value)}" for name, value in options.items())
    imports = [x for x in writer.blocks if x.startswith(("import ", "from "))]
    return imports, [x for x in writer.blocks if x not in imports], arguments


class _Writer:
    """What is in a package is imported. What is in a script or a notebook is copied."""

    def __init__(self) -> None:
        self.blocks: dict[str, None] = {}
        self._seen: set[tuple[int, str]] = set()

    def value(self, value: Any) -> str:
        if isinstance(value, Executor):
            return self._executor(value) if name_if_built_in(value) is value else repr(value.name)
        if isinstance(value, type | types.FunctionType):
            return self._definition(value)
        if isinstance(value, Symbol):
            return self._symbol(value)
        if type(value) in (list, tuple, set, frozenset):
            items = f"[{', '.join(map(self.value, value))}]"
            return items if type(value) is list else f"{type(value).__name__}({items})"
        if type(value) is dict:
            return f"{{{', '.join(f'{self.value(k)}: {self.value(x)}' for k, x in value.items())}}}"
        return self._leaf(value)

    def _leaf(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if type(value) is float:
            return repr(value) if value - value == 0 else f"float('{value}')"
        if isinstance(value, types.ModuleType):
            return f"__import__('importlib').import_module({value.__name__!r})"
        if type(value).__module__ == "torch._ops":
            return f"torch.ops.{value}"
        try:
            return f"__import__('pickle').loads({pickle.dumps(value)!r})"
        except (pickle.PicklingError, TypeError, AttributeError):
            return self._missing(f"a {type(value).__name__}")

    def _missing(self, what: str) -> str:
        self.blocks[f"# Please replace the `...` that stands for {what}."] = None
        return "..."

    def _executor(self, executor: Executor) -> str:
        name = f"{executor.name}_executor"
        kind = self._definition(type(executor))
        if type(executor) is OperatorExecutor:
            lines = [f"{name} = {kind}({executor.name!r})"]
            for target, kernel, options in executor.declared:
                given = [f", {k}={self.value(x)}" for k, x in options.items() if x is not None]
                claim = f"{name}.claim({self.value(target)}{''.join(given)})"
                lines.append(f"{claim}({self.value(kernel)})")
        else:
            state = self.value(vars(executor))
            lines = [f"{name} = object.__new__({kind})", f"vars({name}).update({state})"]
        self.blocks["\n".join(lines)] = None
        return name

    def _symbol(self, symbol: Symbol) -> str:
        for name, module in list(sys.modules.items()):
            for variable, x in vars(module).items() if name.startswith("thunder_like.") else ():
                if x is symbol:
                    return f"{self._leaf(module)}.{variable}"
        if symbol.operator is not None:
            self.blocks["from thunder_like.ops.registry import symbol_for"] = None
            return f"symbol_for(torch.ops.{symbol.operator})"
        self.blocks["from thunder_like.ir import Symbol"] = None
        parts = symbol.name, symbol.function, symbol.infer, symbol.decompose, symbol.gradient
        return f"Symbol({', '.join(map(self.value, (*parts, symbol.tags)))})"

    def _definition(self, thing: Any) -> str:
        module, name = sys.modules.get(thing.__module__), thing.__name__
        is_packaged = getattr(module, "__package__", None) and thing.__module__ != "__main__"
        functions = [x for x in _members(thing) if isinstance(x, types.FunctionType)]
        if getattr(module, name, None) is thing and (is_packaged or not functions):
            self._import(thing.__module__, name)
            return str(name)
        node, text = _find(name, functions[0].__code__) if functions else (None, "")
        if node is None:
            return self._missing(f"{name}, whose source cannot be found")
        scope = dict(functions[0].__globals__)
        for function in functions:
            scope |= inspect.getclosurevars(function).nonlocals
        if (id(thing), name) not in self._seen:
            self._seen.add((id(thing), name))
            for word in dict.fromkeys(_globals_in(symtable.symtable(text, "<executor>", "exec"))):
                if word in scope and word != name:
                    self._bind(word, scope[word])
            if not isinstance(node, ast.Lambda):
                self.blocks[text] = None
        return text if isinstance(node, ast.Lambda) else str(name)

    def _bind(self, word: str, value: Any) -> None:
        if (id(value), word) in self._seen:
            return
        if isinstance(value, types.ModuleType):
            alias = f" as {word}" * (word != value.__name__)
            self.blocks[f"import {value.__name__}{alias}"] = None
        elif owner := _module_with(word, value):
            self._import(owner, word)
        elif (text := self.value(value)) != word:
            self.blocks[f"{word} = {text}"] = None
        self._seen.add((id(value), word))

    def _import(self, module: str, name: str) -> None:
        top = sys.modules[module.partition(".")[0]]
        if top.__name__ not in ("thunder_like", "torch", *sys.stdlib_module_names):
            folder = Path(next(iter(getattr(top, "__path__", None) or [top.__file__]))).parent
            self.blocks[f"import sys\nsys.path.append({str(folder)!r})"] = None
        self.blocks[f"from {module} import {name}"] = None


def _members(thing: Any) -> list[Any]:
    return list(vars(thing).values()) if isinstance(thing, type) else [thing]


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (x.get_name() for x in table.get_symbols() if x.is_global() and x.is_referenced())
    for child in table.get_children():
        yield from _globals_in(child)


def _module_with(word: str, value: Any) -> str | None:
    """The shortest of our own modules that has this very object under this name."""
    if type(value).__module__ == "builtins" and not callable(value):
        return None
    names = sorted((x for x in list(sys.modules) if x.partition(".")[0] == "thunder_like"), key=len)
    return next((x for x in names if vars(sys.modules[x]).get(word) is value), None)


def _find(name: str, code: types.CodeType) -> tuple[ast.AST | None, str]:
    """The innermost definition of this name around some code. Notebook cells have sources too."""
    text = "".join(linecache.getlines(code.co_filename))
    found = list(_around(text, name, code.co_firstlineno))
    if not found:
        return None, ""
    node = found[-1]
    if isinstance(node, ast.Lambda):
        return node, f"({ast.unparse(node)})"
    body = textwrap.dedent("\n".join(text.splitlines()[node.lineno - 1 : node.end_lineno]))
    # Claims are written after the definitions, once the executor exists.
    decorators = [f"@{ast.unparse(x)}\n" for x in node.decorator_list]
    return node, "".join(x for x in decorators if ".claim(" not in x) + body


def _around(text: str, name: str, line: int) -> Iterator[Any]:
    try:
        nodes: Any = ast.walk(ast.parse(text))
    except SyntaxError:
        return
    for node in nodes:
        is_named_so = isinstance(node, _DEFINITIONS) and node.name == name
        is_lambda = isinstance(node, ast.Lambda) and name == "<lambda>"
        if (is_named_so or is_lambda) and _start(node) <= line <= node.end_lineno:
            yield node


def _start(node: Any) -> int:
    return int(min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))))
