"""Classes, descriptors and special methods."""

import abc
import enum
import typing

from . import attempt, program, program_with_breaks


class Base:
    shared = "base"

    def __init__(self, value):
        self.value = value

    def describe(self):
        return ["base", self.value]

    @classmethod
    def make(cls, value):
        return cls(value)

    @staticmethod
    def twice(value):
        return 2 * value

    @property
    def double(self):
        return 2 * self.value

    @double.setter
    def double(self, value):
        self.value = value // 2

    @double.deleter
    def double(self):
        del self.value


class Left(Base):
    def describe(self):
        return ["left", *super().describe()]

    @classmethod
    def make(cls, value):
        return super().make(value + 1)


class Right(Base):
    shared = "right"

    def describe(self):
        captured = lambda: self
        return ["right", *super().describe(), captured().shared, __class__.__name__]


class Both(Left, Right):
    def __init__(self, value):
        super().__init__(value=value)
        self.__private = [value for _ in range(2)]

    def describe(self):
        parent = super()
        return [*parent.describe(), super(Left, self).describe(), super().double, self.__private]


@program
def inheritance(n):
    both = Both.make(n)
    checks = isinstance(both, Right), isinstance(n, str | int), issubclass(Left, (Right, Base))
    return both, both.describe(), Base.describe(both), both.twice(n), checks, type(both).__mro__


@program
def attributes(n):
    item = Base(n)
    item.shared = "own"
    own = item.shared, Base.shared
    del item.shared
    setattr(item, f"field{n}", n)
    item.__dict__["direct"] = vars(item)["value"]
    item.double = 10
    found = item.shared, item.double, getattr(item, "absent", n), hasattr(item, "field3")
    del item.double
    return own, found, item, hasattr(item, "double"), attempt(delattr, item, "absent"), vars(item)


@program
def messages_about_attributes(n):
    messages = []
    for owner in (Base(n), Base, abc, n):
        try:
            owner.absent
        except AttributeError as error:
            messages.append((str(error), error.name))
    return messages


@program
def class_attributes(n):
    Left.shared = n
    seen = Both(0).shared, Both.shared, Right.shared
    Left.shared = "left"
    return seen, Both(0).shared


class Checked:
    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, instance, owner):
        return owner if instance is None else ("checked", instance.__dict__[self.name])

    def __set__(self, instance, value):
        if value > 4:
            raise ValueError
        instance.__dict__[self.name] = value


class Lazy:
    def __get__(self, instance, owner):
        instance.lazy = "kept"
        return "computed"


class Described:
    checked, lazy = Checked(), Lazy()
    constant = property(lambda self: 1)


@program
def descriptors(n):
    item = Described()
    item.checked = 0
    written = attempt(setattr, item, "checked", n), attempt(setattr, item, "constant", n)
    return (
        written,
        item.checked,
        Described.checked,
        item.lazy,
        item.lazy,
        attempt(delattr, item, "constant"),
    )


class Dynamic:
    def __init__(self):
        object.__setattr__(self, "log", [])

    def __getattribute__(self, name):
        return "intercepted" if name == "special" else super().__getattribute__(name)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name.upper()

    def __setattr__(self, name, value):
        self.log.append((name, value))

    def __delattr__(self, name):
        self.log.append(name)

    @property
    def failing(self):
        raise AttributeError


@program
def attribute_hooks(n):
    item = Dynamic()
    item.x = n
    del item.y
    return item.special, item.other, item.failing, hasattr(item, "_hidden"), item.log


class Slotted:
    __slots__ = ("first", "second")

    def __repr__(self):
        return f"Slotted({getattr(self, 'first', None)}, {getattr(self, 'second', None)})"


@program
def slots(n):
    item = Slotted()
    item.first = item.second = n
    del item.second
    return (
        item,
        attempt(lambda: item.second),
        attempt(setattr, item, "third", n),
        str(item),
        f"{item}",
    )


class Vector:
    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return Vector(self.x + other.x) if isinstance(other, Vector) else NotImplemented

    def __radd__(self, other):
        return "reflected", self.x

    def __imul__(self, other):
        self.x *= other
        return self

    def __matmul__(self, other):
        return self.x * other.x

    def __neg__(self):
        return Vector(-self.x)

    def __eq__(self, other):
        return self.x == other.x if isinstance(other, Vector) else NotImplemented

    def __lt__(self, other):
        return self.x < other.x

    def __bool__(self):
        return self.x != 3

    def __call__(self, *args, **kwargs):
        return args, kwargs

    def __float__(self):
        return self.x / 2

    def __format__(self, specification):
        return f"<{self.x}{specification}>"


class Subvector(Vector):
    def __radd__(self, other):
        return "the subclass comes first"


@program
def operator_methods(n):
    a = alias = Vector(n)
    b = Vector(4)
    sums = a + b, 1 + a, [] + a, a + Subvector(1), attempt(lambda: a + 1), a @ b, -a
    tests = (
        a == b,
        a != b,
        a == 1,
        a != 1,
        a > b,
        attempt(lambda: a <= b),
        b in [a],
        [a] == [b],
        not a,
    )
    others = a(n, k=1), float(a), f"{a:!}", max(a, b).x, attempt(lambda: {a})
    a *= 2
    b += a
    return sums, tests, others, a is alias, b


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Indexed:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if isinstance(index, int) and index >= self.size:
            raise IndexError
        return index


class Untruthful:
    def __bool__(self):
        return 1

    def __contains__(self, item):
        return [item]


@program
def container_protocols(n):
    items = Indexed(n)
    iterated = list(Countdown(n)), [*items], list(reversed(items)), 3 in items, 3 in Countdown(n)
    truth = bool(Indexed(n - 3)), attempt(lambda: 1 if Untruthful() else 2), n in Untruthful()
    return iterated, truth, items[1:n, ..., None], sum(Countdown(n)), attempt(iter, Base(n))


class Registry(type):
    def __call__(cls, *args):
        return "made", super().__call__(*args)

    def __getitem__(cls, key):
        return cls, key

    def __instancecheck__(cls, value):
        return value == 3

    @property
    def title(cls):
        return cls.__name__.upper()


class Registered(Base, metaclass=Registry):
    pass


class Replaced:
    def __new__(cls, value):
        return value if value > 3 else super().__new__(cls)

    def __init__(self, value):
        self.value = value


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


@program
def construction(n):
    custom = Registered(n), Registered[n], isinstance(n, Registered), Registered.title, Replaced(n)
    return custom, attempt(Shape), attempt(Described, n), attempt(Base), type(object())


class Items(list):
    def __getitem__(self, index):
        return "item", super().__getitem__(index)


class Table(dict):
    def __missing__(self, key):
        return key * 2

    def __setitem__(self, key, value):
        super().__setitem__(key, [value])

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@program
def subclasses_of_containers(n):
    items, table = Items(range(n)), Table(a=n)
    items.append(n)
    items.note = "note"
    table["b"] = n
    table.update(c=n)
    read = items[0], [*items], items + [1], table[n], table.get(n), table.a, {**table}, dict(table)
    return items, table, read, Pair(n, items), Pair(n, 1) == (3, 1)


class Colour(enum.Enum):
    RED = 3
    GREEN = 4

    def other(self):
        return Colour.RED if self is Colour.GREEN else Colour.GREEN


class Level(enum.IntEnum):
    LOW = 3
    HIGH = 5


class Mode(enum.StrEnum):
    FAST = "mode3"


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


@program
def enumerations(n):
    found = (
        attempt(Colour, n),
        Colour["RED"].other().name,
        [x.value for x in Colour],
        f"{Colour.RED}",
    )
    numbers = n == Level.LOW, n < Level.HIGH, Level.HIGH > n, n in (Level.LOW,), n + Level.LOW
    texts = f"mode{n}" == Mode.FAST, Mode.FAST.upper(), {Colour.RED: n}[Colour.RED], [0] * Level.LOW
    return found, numbers, texts, Permission.READ in Permission.READ | Permission.WRITE


Item = typing.TypeVar("Item")


class Box(typing.Generic[Item]):
    def __init__(self, item):
        self.item = item


class Options(typing.TypedDict):
    size: int


@program
def typing_at_run_time(n):
    value: typing.Optional[list[int]] = typing.cast(list[int], [n])
    return (
        value,
        Box[int](n).item,
        Options(size=n),
        typing.TYPE_CHECKING,
        isinstance(value, typing.Sequence),
    )


@program_with_breaks
def a_class_is_defined(n):
    class Local(Base):
        size = n

        def describe(self):
            return super().describe(), n

    return Local(1).describe(), Local.size, type("Made", (), {"n": n}).n


class Finalized:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("finalized")


@program_with_breaks
def finalizers(n):
    log = []
    Finalized(log)
    return log


class Key:
    def __init__(self, value):
        self.value = value

    def __hash__(self):
        return self.value % 2

    def __eq__(self, other):
        return self.value % 2 == other.value % 2

    def __index__(self):
        return self.value


@program_with_breaks
def custom_keys_and_indices(n):
    return (
        {Key(1): "odd"}.get(Key(n)),
        len({Key(n), Key(1)}),
        "abcdefgh"[Key(n)],
        list(range(Key(n))),
    )
