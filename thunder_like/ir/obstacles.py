"""The kinds of reason for running something natively. `explain` has advice for each."""

import enum


class Obstacle(enum.Enum):
    OTHER = enum.auto()
    TRUTH = enum.auto()  # Python asks whether a tensor is true
    VALUE = enum.auto()  # Python needs a tensor's values
    SHAPE = enum.auto()  # a result's shape depends on values
    UNEXPECTED = enum.auto()  # a tensor's values are not as the trace assumes
    REAL_TENSOR = enum.auto()  # a tensor's memory, or its place in autograd's graph, is needed
    UNUSUAL_TENSOR = enum.auto()
    SHARED_MEMORY = enum.auto()
    NUMPY = enum.auto()
    BACKWARD = enum.auto()
    OUTPUT = enum.auto()  # printing, logging and the like
    SYSTEM = enum.auto()  # the clock, or random numbers that are not torch's
    NATIVE_CODE = enum.auto()
    ASKED_FOR = enum.auto()  # by `torch.compiler.disable` and the like
    WHOLE_FUNCTION = enum.auto()  # it runs natively with all that it calls
    CLASS = enum.auto()  # one is defined
    RAISES = enum.auto()
    LONG_TRACE = enum.auto()
    BUSY_PYTHON = enum.auto()
    KEEPS_CHANGING = enum.auto()  # so often that its place has reached the limit of compilations
    RESTLESS = enum.auto()  # a step would be compiled for each value, length or set of keys
    MODE = enum.auto()
    SWITCHED_OFF = enum.auto()
    PYTHON_VERSION = enum.auto()
    TORCH_VERSION = enum.auto()
    FAULT = enum.auto()  # of the compiler
