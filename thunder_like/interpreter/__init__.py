"""CPython bytecode on explicit frames. It knows nothing of torch or of tracing."""

from thunder_like.interpreter.decoding import IS_SUPPORTED, decode
from thunder_like.interpreter.frames import Deferred, Frame, bind
from thunder_like.interpreter.instructions import (
    NULL,
    UNBOUND,
    Code,
    Instruction,
    Operation,
    Undecodable,
)
from thunder_like.interpreter.machine import Generator, Interpreter, Raised

__all__ = [
    "IS_SUPPORTED",
    "NULL",
    "UNBOUND",
    "Code",
    "Deferred",
    "Frame",
    "Generator",
    "Instruction",
    "Interpreter",
    "Operation",
    "Raised",
    "Undecodable",
    "bind",
    "decode",
]
