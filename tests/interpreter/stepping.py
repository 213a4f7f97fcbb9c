"""An interpreter that steps into every Python function that it can decode."""

import types

from thunder_like.interpreter import (
    Frame,
    Generator,
    Interpreter,
    Undecodable,
    bind,
    decode,
    machine,
    semantics,
)


def frame_for(function, args, kwargs):
    """None if the arguments do not fit."""
    code, keywords = decode(function.__code__), function.__kwdefaults__ or {}
    variables = bind(
        code,
        args,
        kwargs,
        function.__closure__ or (),
        lambda: function.__defaults__ or (),
        lambda name: [keywords[name]] if name in keywords else [],
    )
    return None if variables is None else Frame(code, function.__globals__, variables, [])


class Stepping(Interpreter):
    def call(self, function, args, kwargs):
        if type(function) is types.MethodType:
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if function is machine.resume:
            return self.resumed(*args)
        if function is next and len(args) == 1 and type(args[0]) is Generator:
            return self.resumed(args[0], None)
        if type(function) is types.FunctionType and self._enters(function):
            try:
                frame = frame_for(function, args, kwargs)
            except Undecodable:
                frame = None
            if frame is not None:
                return Generator(frame) if frame.code.is_generator else frame
        return super().call(function, args, kwargs)

    @staticmethod
    def _enters(function):
        """The helpers of instructions are written with those very instructions."""
        return function.__globals__ is not vars(semantics)


def interpret(function, *args, kind=Stepping):
    interpreter = kind([frame_for(function, args, {})])
    interpreter.run()
    return interpreter.outcome()
