"""Whatever a call reads may have changed since the last one."""

import abc
import collections.abc
import contextvars
import dataclasses
import enum
import functools
import logging
import math
import os
import re
import sys
import threading
import types
import typing
import weakref

import numpy
import pytest
import torch

import thunder_like
from tests.capture.scenarios import Holder, X, calls, compare, scenario, setting, with_breaks
from tests.interpreter.corpus import attempt


@scenario
def test_constants_that_compare_equal(jit):
    f = jit(lambda x, c: (x.long() * c, c, str(c)))
    for c in (1, 1.0, True, 0.0, -0.0, math.nan, math.inf, 0.0, 1, 1j):
        yield f(X, c)


@scenario
def test_tuples_of_numbers(jit):
    f = jit(lambda x, shape: (x.view(shape), shape, shape == (3, 4), {shape: 0}, max(shape)))
    for shape in ((2, 6), (3, 4), (4, 3), (12,), (2, 3, 2), (6, 2), (2, 6)):
        yield f(torch.arange(12), shape)


@scenario(most_compilations=2)
def test_nested_tuples_sizes_and_slices_become_symbolic(jit):
    f = jit(lambda x, pair, size, part: (x * pair[1][0] + pair[0], x + size[0], x[part], size))
    for n in range(2, 7):
        yield f(torch.arange(9), (n, (n / 2, "a")), torch.Size([n, 2]), slice(1, n + 1))


@scenario
def test_an_empty_tuple_is_not_tied_to_its_first_source(jit):
    f = jit(lambda a, b: (len(a), len(b), a + b))
    for a, b in (((1,), ()), ((), ()), ((), (2,)), ((3,), ()), ((), ())):
        yield f(a, b)


@scenario
def test_matches_that_print_alike(jit):
    f = jit(lambda match: match.group(1))
    for last in "ab":
        yield f(re.match(r"x*(.)", "x" * 100 + last))


@scenario
def test_globals_and_builtins(jit):
    namespace = {"scale": 2}
    f = jit(eval("lambda x: x * scale + abs(-3)", namespace))
    changes = {"scale": 3}, {"scale": X}, {"abs": lambda value: 7}
    yield from calls(f, *[functools.partial(namespace.update, change) for change in changes])
    yield from calls(f, lambda: namespace.pop("abs"))


@scenario
def test_closures_of_one_code_object(jit):
    def make(scale, shift=0):
        return lambda x, shift=shift, *, power=shift + 1: x**power * scale + shift

    f = jit(lambda x, g: g(x))
    for g in (make(1), make(2), make(X), make(2, 1), make(3, 2), torch.neg, lambda x: -1):
        yield f(X, g)


@scenario
def test_the_parts_of_a_function(jit):
    def g(x, a=1, *, b=2):
        return x * a + b

    yield from calls(
        jit(lambda x: g(x)),
        *setting(g, "__defaults__", (3,), (9, 4), (X,)),
        *setting(g, "__kwdefaults__", {"b": 5}),
        lambda: g.__kwdefaults__.update(b=6),
        *setting(g, "__code__", (lambda x, a, *, b: x - a - b).__code__),
    )


@scenario
def test_attributes_that_appear_and_disappear(jit):
    class Parent:
        pass

    class Child(Parent):
        pass

    item = Child()
    yield from calls(
        jit(lambda x: x * getattr(item, "scale", 1)),
        *setting(Parent, "__getattr__", lambda self, name: 2),
        *setting(Parent, "scale", 3, 4),
        *setting(Child, "scale", 5),
        *setting(item, "scale", 6),
        *setting(Child, "scale", property(lambda self: 7)),
        lambda: delattr(Child, "scale"),
        lambda: delattr(item, "scale"),
        *setting(Child, "__getattribute__", lambda self, name: 8),
    )


@scenario
def test_methods_and_classes_are_replaced(jit):
    class First:
        def apply(self, x):
            return x + 1

    class Second:
        def apply(self, x):
            return x + 2

    class Child(First):
        def apply(self, x):
            return super().apply(x) * 2

    item = Child()
    yield from calls(
        jit(lambda x: (item.apply(x), isinstance(item, Second), bool(item))),
        *setting(First, "apply", lambda self, x: x + 3),
        *setting(Child, "__bases__", (Second,)),
        *setting(Child, "__len__", lambda self: 0),
        *setting(item, "__class__", First),
        *setting(item, "apply", torch.neg, Second().apply, X.add),
        *setting(item, "__dict__", {}),
    )


@scenario
def test_slots_and_named_tuples(jit):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        scale: float

    Pair = collections.namedtuple("Pair", "first second")
    item = Slotted(Pair(1, 2))
    yield from calls(
        jit(lambda x: x * getattr(item, "scale", Pair(0, 0)).second),
        *setting(item, "scale", Pair(1, 3), Pair(1, 4), Pair(1, X)),
        lambda: delattr(item, "scale"),
        *setting(item, "scale", Pair(1, 5)),
    )


@scenario
def test_attributes_of_modules_and_enumerations(jit):
    Kind = enum.Enum("Kind", "ADD MULTIPLY")
    module = types.ModuleType("settings")
    module.kind, Kind.ADD.amount = Kind.ADD, 1
    yield from calls(
        jit(lambda x: x + module.kind.amount if module.kind == Kind.ADD else x * module.kind.value),
        *setting(Kind.ADD, "amount", 2),
        *setting(module, "kind", Kind.MULTIPLY),
    )


@pytest.mark.parametrize(
    "read",
    [
        len, list, sum, sorted, max, bool, str, tuple, set,
        lambda items: 5 in items,
        lambda items: [x for x in items],  # noqa: C416
        lambda items: (lambda *args: args)(*items),
        lambda items: torch.tensor(list(items)),
        lambda items: items == type(items)(),
    ],
)  # fmt: skip
def test_the_contents_of_containers(read):
    def run(jit):
        for kind in (list, set, collections.deque, dict.fromkeys):
            f, items = jit(lambda items: read(items)), kind([1, 2])
            for contents in ([1, 2], [2, 1], [1, 5], [4], [1, 2, 3]):
                items.clear()
                (getattr(items, "extend", None) or items.update)(kind(contents))
                yield f(items)

    compare(run, fullgraph=True)


@scenario
def test_dictionaries(jit):
    table = collections.OrderedDict(a=1)
    yield from calls(
        jit(lambda x: (x * table.get("b", 0), "c" in table, [*table.items()], {**table})),
        lambda: table.update(b=2),
        lambda: table.update(b=3),
        lambda: table.move_to_end("a"),
        lambda: table.update(c=X),
        table.clear,
    )


@scenario
def test_keys_that_vary(jit):
    table = {"a": 1, "b": X, 0: 2, 1: 3.0}
    f = jit(lambda key: (key in table, table.get(key), attempt(lambda: table[key])))
    for key in ("a", "b", "c", "a", "d", 0, 1, 2, 0, True, 1.0, (0,), None):
        yield f(key)


@scenario
def test_objects_as_keys(jit):
    first, second = Holder(), torch.ones(1)
    table = {first: 1, second: 2, Holder: 3, (first, 0): 4}
    f = jit(lambda key: (table.get(key), table.get((key, 0)), len({key, first, second})))
    for key in (Holder(), first, Holder(), X, second, Holder, int):
        yield f(key)


@scenario
def test_identity(jit):
    f = jit(lambda a, b: (a is b, a == b, a in [b], id(a) == id(b)))
    first, second = Holder(), Holder()
    for pair in ((first, second), (first, first), (second, second), (second, first)):
        yield f(*pair)


@scenario
def test_partials_and_bound_methods(jit):
    f = jit(lambda x, g: g(x))
    add = functools.partial(torch.add, other=1)
    yield from calls(f, lambda: add.keywords.update(other=2), args=(X, add))
    first, second = [], []
    for g in (functools.partial(torch.sub, X), first.append, second.append, second.extend):
        yield f(X, g), first, second


@scenario
def test_subclasses_of_numbers_and_strings(jit):
    class Size(int):
        pass

    class Name(str):
        pass

    f = jit(lambda size, name: (size + 1, size > 2, name.upper(), name == "a", f"{size}{name}"))
    for size, name in ((2, "a"), (3, "b"), (4, "a")):
        yield f(Size(size), Name(name))


@scenario
def test_the_environment(jit):
    name = "THUNDER_LIKE_TEST_SETTING"
    yield from calls(
        jit(lambda x: (x * int(os.environ.get(name, 1)), os.getenv(name), name in os.environ)),
        lambda: os.environ.update({name: "2"}),
        lambda: os.environ.update({name: "3"}),
        lambda: os.environ.pop(name),
    )


@scenario
def test_thread_and_context_state(jit):
    local, variable = threading.local(), contextvars.ContextVar("variable")
    f = jit(lambda x: x * getattr(local, "scale", 1) + variable.get(0))
    yield from calls(f, *setting(local, "scale", 2), lambda: variable.set(3))
    results = []
    thread = threading.Thread(target=lambda: results.append(f(X)))
    thread.start()
    thread.join()
    yield results


@scenario
def test_the_callers_exception(jit):
    f = jit(lambda: sys.exc_info()[0])
    yield f()
    try:
        raise KeyError
    except KeyError:
        yield f()
    yield f()


@scenario
def test_dispatch_tables_and_caches(jit):
    @functools.singledispatch
    def apply(value):
        return 0

    @functools.cache
    def scale(n):
        return n * holder.scale

    holder = Holder(scale=2)
    yield from calls(
        jit(lambda x: apply(x) + scale(3)),
        lambda: apply.register(torch.Tensor, torch.neg),
        *setting(holder, "scale", 5),
        scale.cache_clear,
    )


@with_breaks
def test_a_cached_function_reads_what_was_just_written(jit):
    class Table(Holder):
        @functools.cache  # noqa: B019
        def entry(self, key):
            return self.scale

    @functools.cache
    def entry(key):
        return scale

    def f(key):
        nonlocal scale
        table.scale = scale = key
        return table.entry(key), entry(key)

    table, scale, f = Table(scale=0), 0, jit(f)
    for key in (1, 2, 3):
        yield f(key)


@with_breaks
def test_methods_that_native_code_would_call(jit):
    class Ranked(Holder):
        def __lt__(self, other):
            return self.rank < other.rank

        def __gt__(self, other):
            return self.rank > getattr(other, "rank", other)

    class Kind(enum.Enum):
        ONLY = 1

        def __str__(self):
            return f"rank {first.rank}"

    first, second = Ranked(rank=1), Ranked(rank=2)
    reads = (
        lambda: sorted([first, second])[0] is first,
        lambda: (first < second, 2 < first, (first, 0) < (second, 0)),  # noqa: SIM300
        lambda: (str(Kind.ONLY), f"{Kind.ONLY}"),
    )
    for read in reads:
        yield from calls(jit(read), *setting(first, "rank", 3, 0, 4, 1), args=())


@with_breaks
def test_sets_of_tuples(jit):
    first, second, pairs = Holder(), Holder(), set()
    f = jit(lambda: (first, 0) in pairs)
    for pair in ((first, 0), (second, 0), (first, 1), (first, 0)):
        pairs.clear()
        pairs.add(pair)
        yield f()


@scenario
def test_a_module_appears(jit):
    def f():
        try:
            import a_module_that_appears
        except ImportError:
            return None
        return a_module_that_appears.__name__

    name = "a_module_that_appears"
    yield from calls(
        jit(f),
        lambda: sys.modules.update({name: types.ModuleType("first")}),
        lambda: sys.modules.update({name: types.ModuleType("second")}),
        lambda: sys.modules.pop(name),
        args=(),
    )


@with_breaks
def test_logging_levels(jit):
    logger, records = logging.Logger("scenario", logging.WARNING), []
    logger.addFilter(lambda record: records.append((record.getMessage(), record.lineno)))

    def f(x):
        logger.info("size %d", len(x))
        return x + 1, records

    def enable():
        logger.setLevel(logging.INFO)
        logger._cache.clear()  # only registered loggers are told

    yield from calls(jit(f), enable)


@with_breaks
def test_arrays_that_existed_before(jit):
    array = numpy.array([1.0, 2.0, 3.0])
    f = jit(lambda x: (x * array[0] + array.sum(), x + torch.from_numpy(array), array.shape))
    yield from calls(f, lambda: array.fill(5))


@with_breaks
def test_a_proxy_shows_what_was_just_written(jit):
    class Counted:
        total = 0

    table = {"a": 0}
    proxy = types.MappingProxyType(table)

    def f(x):
        table["a"] += 1
        Counted.total += 1
        return x * proxy["a"] + Counted.__dict__["total"]

    yield from calls(jit(f), lambda: None)


@scenario(most_compilations=2)
def test_a_numpy_learning_rate(jit):
    group = {}

    def f(x):
        rate = group["lr"]
        step = max(rate / (1 - 0.5**2), 1e-8) if rate > 0 else 0.0
        results = x.add(x, alpha=-rate), rate * x, x * (1 - step), x * math.sqrt(rate)
        return results, step, isinstance(rate, float), f"{rate:.3f}", float(numpy.cos(rate))

    f = jit(f)
    for step in range(1, 6):
        group["lr"] = numpy.float64(step) / 8
        yield f(X)


@scenario
def test_numpy_numbers_keep_their_types(jit):
    f = jit(
        lambda x, n: (torch.tensor(n), torch.as_tensor([n]), x * n, n + 1, type(n), [0] * int(n))
    )
    for kind in (numpy.float64, numpy.float32, numpy.int32):
        for value in (1, 2, 3):
            yield f(X, kind(value))


@scenario(most_compilations=2)
def test_numpy_on_sizes(jit):
    def f(x):
        flat = x.reshape(-1, int(numpy.prod(x.shape[1:]))) / numpy.sqrt(x.shape[0]) ** 2
        table = torch.from_numpy(numpy.linspace(0, 1, 5, dtype=numpy.float32) * 2)
        return flat, table, x * numpy.log2(4), numpy.arange(3)[::-1].tolist(), numpy.pi

    f = jit(f)
    for size in (4, 16, 64, 256):
        yield f(torch.ones(size, 2, 3))


@with_breaks
def test_numpy_on_tensor_data(jit):
    def f(x):
        y = x * 2
        array = y.numpy()
        array += 1
        return y + float(numpy.sum(array)), torch.from_numpy(numpy.asarray(x) ** 2)

    f = jit(f)
    for scale in (1, 2, 3):
        yield f(X * scale)


@with_breaks
def test_an_array_and_its_tensor_share_memory(jit):
    def f(x):
        array = numpy.zeros(3, dtype=numpy.float32)
        tensor = torch.from_numpy(array)
        tensor += x
        array[0] = 7
        return tensor * 2, array

    yield from calls(jit(f))


@scenario(most_compilations=2)
def test_sizes_in_messages(jit):
    def f(x):
        message = f"got {x.shape} and {x.size(0):>4}, or " + "%d" % len(x) + str(list(x.shape))  # noqa: UP031
        assert x.ndim == 2, message
        return x + 1, message, x.shape, x.shape[:1] + (3,), x.size(0) / 2, list(x.shape)

    f = jit(f)
    for size in (2, 3, 4, 5):
        yield f(torch.ones(size, 2))


@scenario
def test_a_subclass_hides_an_attribute_that_the_call_writes(jit):
    class Parent:
        pass

    class Child(Parent):
        pass

    def f(x):
        Parent.scale = 2
        return x * Child.scale

    yield from calls(jit(f), *setting(Child, "scale", 7))


@scenario
def test_a_class_is_registered_as_abstract(jit):
    first, second = (abc.ABCMeta(name, (), {}) for name in ("First", "Second"))
    holder = Holder()
    f = jit(lambda x: (x + isinstance(holder, first), x + issubclass(Holder, (int, second))))
    yield from calls(f, lambda: first.register(Holder), lambda: second.register(Holder))


@scenario
def test_a_class_is_registered_behind_an_alias(jit):
    kind = type("Kind", (), {})
    value, either = kind(), int | collections.abc.Set
    f = jit(lambda x: (x + isinstance(value, typing.Sequence), x + issubclass(kind, either)))
    parents = collections.abc.Sequence, collections.abc.Set
    yield from calls(f, *(functools.partial(x.register, kind) for x in parents))


@scenario(fullgraph=sys.version_info < (3, 12))  # later ones ask `inspect.getattr_static`
def test_a_protocol_with_data_is_not_met(jit):
    @typing.runtime_checkable
    class Named(typing.Protocol):
        name: str

    holder = Holder()
    yield from calls(jit(lambda x: x + isinstance(holder, Named)))


@pytest.mark.parametrize("base", [type, abc.ABCMeta])
def test_a_metaclass_changes_its_mind_about_subclasses(base):
    def program(jit):
        accepted = set()

        class Chooser(base):
            def __subclasscheck__(cls, subclass):
                return subclass in accepted

        class Chosen(metaclass=Chooser):
            pass

        def f(x, value):
            kinds = (Chosen, (str, Chosen), str | Chosen, (str, (bytes, Chosen)))
            answers = [(isinstance(value, kind), issubclass(Holder, kind)) for kind in kinds]
            return x + 1, answers, isinstance(x, Chosen)

        jitted = jit(f)
        for change in (Holder, torch.Tensor, Holder):
            accepted ^= {change}
            yield from calls(jitted, args=(X, Holder()))

    compare(program, fullgraph=True)


@scenario
def test_a_metaclass_narrows_what_is_registered(jit):
    class Narrow(abc.ABCMeta):
        def __subclasscheck__(cls, subclass):
            return subclass is not str and super().__subclasscheck__(subclass)

    class Kind(metaclass=Narrow):
        pass

    f = jit(lambda x: (x + 1, issubclass(int, Kind), isinstance(1, Kind), isinstance("", Kind)))
    for registered in (bytes, int, str):
        Kind.register(registered)
        yield from calls(f)


@scenario
def test_the_check_of_type_ignores_what_is_registered(jit):
    class Strict(abc.ABCMeta):
        __subclasscheck__ = type.__subclasscheck__

    class Kind(metaclass=Strict):
        pass

    Kind.register(list)
    yield from calls(jit(lambda x: (x + isinstance([], Kind), issubclass(list, Kind))))
    yield from calls(jit(lambda x: x + type.__instancecheck__(collections.abc.Sequence, [])))


@with_breaks
def test_two_tensors_share_one_array(jit):
    def f(x):
        array = numpy.zeros(3)
        first, second = torch.from_numpy(array), torch.from_numpy(array)
        first += x
        return second * 1

    yield from calls(jit(f))


@with_breaks
def test_two_results_share_one_array(jit):
    def f(x):
        array = numpy.zeros(3)
        return x + 1, torch.from_numpy(array), torch.as_tensor(array)

    for y, first, second in calls(jit(f)):
        yield y, first.add_(1), second


@with_breaks
def test_an_array_is_read_after_its_tensor_is_written(jit):
    def f(x):
        array = numpy.zeros(3)
        torch.from_numpy(array).add_(x)
        return torch.tensor(array)

    yield from calls(jit(f))


@scenario
def test_an_array_serves_several_tensors(jit):
    def f(x):
        order, scales = numpy.array([2, 0, 1]), numpy.ones(3, dtype=numpy.float32)
        first, second = numpy.zeros((2, 3))
        rows = torch.from_numpy(first).add_(x), torch.from_numpy(second)
        y = x[order].mul_(2)[order] * torch.FloatTensor(scales) + torch.FloatTensor(scales)
        return y, rows

    yield from calls(jit(f))


@scenario
def test_an_array_is_copied_twice_and_legacy_types_are_made(jit):
    def f(x):
        array = numpy.ones(3)
        copies = torch.tensor(array).add_(x), torch.tensor(array * 2)
        return copies, torch.IntTensor([1, 2, 3]) * x, torch.ByteTensor([1]) + 255

    yield from calls(jit(f))


@scenario
def test_numpy_numbers_and_arrays_in_python_code(jit):
    def f(x):
        array = numpy.zeros(3)
        for position, value in enumerate(array[:-1]):
            array[position + 1] = value + 1
        return [1] * numpy.prod(x.shape), array.tolist()

    yield from calls(jit(f))


@with_breaks
def test_an_array_is_written_through_its_flat_view(jit):
    def f(x):
        array = numpy.zeros((3, 1))
        array.flat[0] = 3
        return x * torch.tensor(array)

    yield from calls(jit(f))


@scenario
def test_a_wrapper_of_a_pure_function_is_not_pure(jit):
    holder = Holder(scale=1)

    @functools.wraps(math.sqrt)
    def scaled(number):
        return math.sqrt(number) * holder.scale

    yield from calls(jit(lambda x: x * scaled(4)), *setting(holder, "scale", 2))


def uses_everything(model, x, options):
    def run(y):
        return model(y) * options.scale

    try:
        options.absent  # noqa: B018
    except AttributeError:
        options.latest = {model: run(x), x: x.shape}
    for parameter in model.parameters():
        if options.has_break and parameter.sum() > 0:
            x = x + 1
    return options.apply(x)


@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.usefixtures("without_cycle_collector")
def test_the_cache_keeps_nothing_alive(has_break):
    jitted = thunder_like.jit(uses_everything, executors=["torch"], fullgraph=not has_break)
    for size in (2, 3, 4):
        model, x = torch.nn.Linear(3, 3), torch.ones(size, 3)
        options = Holder(scale=torch.ones(3), has_break=has_break, apply=model.forward)
        result = jitted(model, x, options)
        references = [weakref.ref(y) for y in (model, model.weight, x, options.scale, result)]
        del model, x, options, result
        assert [reference() for reference in references] == [None] * 5
