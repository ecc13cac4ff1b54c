"""Places to keep a counter. Each function returns a `tick` that gives 1, 2, 3, ..."""

import array
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import mmap
import operator
import os
import queue
import random
import sys
import threading
import types
import weakref

import numpy as np
import torch

COUNTERS = {}
TICKS = 0


def counter(make):
    COUNTERS[make.__name__] = make
    return make


def bump(container, key):
    container[key] += 1
    return container[key]


def bump_n(owner):
    owner.n += 1
    return owner.n


class Box:
    def __init__(self):
        self.n = 0


def in_item(name, make, key):
    COUNTERS[name] = lambda: functools.partial(bump, make(), key)


def in_attribute(name, make):
    def build():
        owner = make()
        owner.n = 0
        return lambda: bump_n(owner)

    COUNTERS[name] = build


def in_iterator(name, make):
    COUNTERS[name] = lambda: functools.partial(next, make())


in_item("end of a long list", lambda: [0] * 30_000, -1)
in_item("end of a long dict", lambda: dict.fromkeys(range(30_000), 0), 29_999)
in_item("end of a long array", lambda: np.zeros(500_000), -1)
in_item("strided array", lambda: np.zeros((40, 40))[::2, ::-3].T, (-1, -1))
in_item("object array", lambda: np.zeros(300, object), -1)
in_item("record of an array", lambda: np.zeros(3, [("n", "f8")])[1], "n")
in_item("masked array", lambda: np.ma.zeros(3), 1)
in_item("bytearray", lambda: bytearray(400), -1)
in_item("array.array", lambda: array.array("d", [0] * 400), -1)
in_item("memoryview", lambda: memoryview(bytearray(4)), 2)
in_item("deque", lambda: collections.deque([0] * 400), -1)
in_item("Counter", collections.Counter, "n")
in_item("defaultdict", lambda: collections.defaultdict(int), "n")
in_item("ChainMap", lambda: collections.ChainMap({"n": 0}), "n")
in_item("UserList", lambda: collections.UserList([0]), 0)
in_item("ctypes array", lambda: (ctypes.c_int * 3)(), 1)
in_item("ctypes pointer", lambda: ctypes.pointer(ctypes.c_int()), 0)
in_item("mmap", lambda: mmap.mmap(-1, 8), 3)

in_attribute("instance", Box)
in_attribute("SimpleNamespace", types.SimpleNamespace)
in_attribute("class", lambda: type("Holder", (), {}))
in_attribute("function", lambda: lambda: None)
in_attribute("module", lambda: types.ModuleType("holder"))
in_attribute("thread-local", threading.local)
in_attribute("tensor attribute", lambda: torch.zeros(1))
in_attribute("nn.Module", torch.nn.Identity)
in_attribute("exception", ValueError)
in_attribute("partial", lambda: functools.partial(print))
in_attribute("list subclass", type("Tagged", (list,), {}))
in_attribute("slot", type("Slotted", (), {"__slots__": "n"}))
in_attribute("slot of a base", type("Derived", (type("Base", (), {"__slots__": ["n"]}),), {}))
in_attribute("dataclass", dataclasses.make_dataclass("Record", [("n", int, 0)], slots=True))
in_attribute(
    "ctypes structure", type("S", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_int)]})
)

in_iterator("itertools.count", lambda: itertools.count(1))
in_iterator("itertools.cycle", lambda: itertools.cycle(range(1, 99)))
in_iterator("generator", lambda: (n for n in range(1, 99)))
in_iterator("range iterator", lambda: iter(range(1, 99)))
in_iterator("array iterator", lambda: np.arange(1, 99).flat)
in_iterator("lines of a text", lambda: map(int, io.StringIO("\n".join(map(str, range(1, 99))))))


@counter
def cell():
    n = 0

    def tick():
        nonlocal n
        n += 1
        return n

    return tick


@counter
def default_argument():
    return lambda box=[0]: bump(box, 0)


@counter
def dict_key():
    holder = {0: None}

    def tick():
        holder[holder.popitem()[0] + 1] = None
        return max(holder)

    return tick


@counter
def object_as_a_key():
    holder = {Box(): None}
    return lambda: bump_n(*holder)


@counter
def member_of_a_set():
    holder = {0}
    return lambda: holder.add(holder.pop() + 1) or max(holder)


@counter
def member_of_a_frozenset():
    holder = frozenset([Box()])
    return lambda: bump_n(*holder)


@counter
def order_of_a_dict():
    holder = collections.OrderedDict.fromkeys(range(99))
    return lambda: holder.move_to_end(next(iter(holder))) or next(iter(holder))


@counter
def order_of_an_array():
    field = np.arange(9000.0)

    def tick():
        field[:] = np.roll(field, -1)
        return field[0]

    return tick


@counter
def last_of_many_objects():
    boxes = [{"box": Box()} for _ in range(25_000)]
    return lambda: bump_n(boxes[len(boxes) - 1]["box"])


@counter
def at_a_subscript_that_varies():
    rows = [[0] for _ in range(9000)]

    def tick():
        for i in range(3):
            row = rows[i]
        return bump(row, 0)

    return tick


@counter
def at_a_subscript_rebound_on_its_line():
    rows = [[0] for _ in range(9000)]
    return lambda i=0: (i := 5) and bump(rows[i], 0)


@counter
def end_of_a_long_chain():
    head = Box()
    for _ in range(1500):
        head = types.SimpleNamespace(link=head)

    def tick():
        node = head
        while hasattr(node, "link"):
            node = node.link
        return bump_n(node)

    return tick


@counter
def behind_constant_subscripts():
    config = {"dt": 0.1, "inner": [None, [0]]}
    return lambda: bump(config["inner"][1], 0)


@counter
def row_of_an_array():
    table = np.zeros((3, 4))
    return lambda: bump(table[1], 2)


@counter
def base_of_a_view():
    view = np.zeros(4)[:1]
    return lambda: bump(view.base, 3)


@counter
def object_in_an_array():
    boxes = np.array([Box()])
    return lambda: bump_n(boxes[0])


@counter
def global_variable():
    def tick():
        global TICKS
        TICKS += 1
        return TICKS

    globals()["TICKS"] = 0
    return tick


@counter
def global_by_a_computed_name():
    globals()["TICKS"], name = 0, "ticks"
    return lambda: bump(globals(), name.upper())


@counter
def global_of_a_module_imported_in_the_step():
    def tick():
        import tests.compiler.frontend.counters as module

        module.TICKS += 1
        return module.TICKS

    globals()["TICKS"] = 0
    return tick


@counter
def global_by_getattr():
    module, name = sys.modules[__name__], "stash"
    module.STASH = [0]
    return lambda: bump(getattr(module, name.upper()), 0)


@counter
def global_by_sys_modules():
    globals()["STASH"] = [0]
    return lambda: bump(sys.modules[__name__].STASH, 0)


@counter
def attribute_of_a_trusted_module():
    math.revstep_test_ticks = [0]
    return lambda: bump(math.revstep_test_ticks, 0)


@counter
def attribute_by_a_computed_name():
    holder, index = types.SimpleNamespace(box1=[0]), 1
    return lambda: bump(getattr(holder, "box" + str(index)), 0)


@counter
def attribute_by_vars():
    holder = types.SimpleNamespace(box=[0])
    return lambda: bump(vars(holder)["box"], 0)


@counter
def attribute_by_attrgetter():
    holder, get = types.SimpleNamespace(box=[0]), operator.attrgetter("box")
    return lambda: bump(get(holder), 0)


@counter
def attribute_by_pattern():
    holder = types.SimpleNamespace(box=[0])

    def tick():
        match holder:
            case types.SimpleNamespace(box=box):
                return bump(box, 0)

    return tick


@counter
def behind_a_property_of_a_base():
    class Base:
        now = property(lambda self: bump(self._hidden, 0))

    clock = type("Derived", (Base,), {})()
    clock._hidden = [0]
    return lambda: clock.now


@counter
def behind_an_operator():
    class Clock:
        ticks = (0,)

        def __neg__(self):
            type(self).ticks = (self.ticks[0] + 1,)
            return self.ticks[0]

    clock = Clock()
    return lambda: -clock


@counter
def in_a_constructor():
    made = []

    class Numbered:
        def __init__(self):
            made.append(None)
            self.number = len(made)

    return lambda: Numbered().number


@counter
def in_a_method_of_a_class_made_at_run_time():
    box = Box()
    return types.new_class("Clock", exec_body=lambda d: d.update(__call__=lambda _: bump_n(box)))()


@counter
def in_a_metaclass():
    box = Box()
    clock = type("Meta", (type,), {"__call__": lambda cls: bump_n(box)})("Clock", (), {})
    return lambda: clock()


@counter
def in_a_hook_of_a_submodule():
    box, net = Box(), torch.nn.Sequential(torch.nn.Identity())
    net[0].register_forward_hook(lambda *_: bump_n(box))
    return lambda: net(0)


@counter
def in_a_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    optimizer.step()
    return lambda: scheduler.step() or scheduler.last_epoch


@counter
def behind_a_decorator():
    return torch.no_grad()(cell())


@counter
def behind_a_cache():
    box = functools.lru_cache(4)(Box)
    return lambda: bump_n(box())


@counter
def hits_of_a_cache():
    cached = functools.cache(lambda: None)
    cached()
    return lambda: cached() or cached.cache_info().hits


@counter
def behind_a_bound_method():
    log = []
    append, length = log.append, log.__len__
    return lambda: append(0) or length()


@counter
def behind_a_mapping_proxy():
    view = types.MappingProxyType({"box": Box()})
    return lambda: bump_n(view["box"])


@counter
def behind_a_weak_reference():
    globals()["KEPT"] = box = Box()
    reference = weakref.ref(box)
    return lambda: bump_n(reference())


@counter
def behind_a_weak_proxy():
    globals()["KEPT"] = box = Box()
    return functools.partial(bump_n, weakref.proxy(box))


@counter
def context_variable():
    variable = contextvars.ContextVar("ticks", default=0)
    return lambda: variable.set(variable.get() + 1) and variable.get()


@counter
def environment():
    def tick():
        os.environ["REVSTEP_TEST_TICKS"] = str(int(os.environ["REVSTEP_TEST_TICKS"]) + 1)
        return int(os.environ["REVSTEP_TEST_TICKS"])

    os.environ["REVSTEP_TEST_TICKS"] = "0"
    return tick


@counter
def python_queue():
    line = queue.Queue()
    return lambda: line.put(0) or line.qsize()


@counter
def c_queue():
    line = queue.SimpleQueue()
    return lambda: line.put(0) or line.qsize()


@counter
def position_in_a_file():
    file = io.BytesIO(bytes(range(1, 99)))
    return lambda: file.read(1)[0]


@counter
def contents_of_a_file():
    file = io.BytesIO(b"\0")

    def tick():
        n = file.getvalue()[0] + 1
        file.write(bytes([n]))
        file.seek(0)
        return n

    return tick


def in_draws(name, seed, draw):
    """`tick` counts by finding each draw in a list of them."""

    def make():
        seed(0)
        numbers = {draw(): n for n in range(1, 99)}
        seed(0)
        return lambda: numbers[draw()]

    COUNTERS[name] = make


in_draws("random", random.seed, lambda: random.random())
in_draws("np.random", np.random.seed, lambda: np.random.rand())
in_draws("np.random's functions", np.random.seed, lambda: np.random.sample())


@counter
def value_of_an_enum():
    counts = enum.Enum("Counts", {"STEPS": [0]})
    return lambda: bump(counts.STEPS.value, 0)


@counter
def cell_behind_a_ufunc():
    box = Box()
    return np.frompyfunc(lambda: bump_n(box), 0, 1)


@counter
def in_a_log_handler():
    class Counting(logging.Handler):
        n = 0

        def emit(self, record):
            self.n += 1

    log, handler = logging.Logger("counted"), Counting()
    log.addHandler(handler)
    return lambda: log.error("step") or handler.n


@counter
def numpy_generator():
    numbers = dict(zip(np.random.default_rng(0).random(98), range(1, 99), strict=True))
    generator = np.random.default_rng(0)
    return lambda: numbers[generator.random()]


@counter
def tensor_through_numpy():
    count = torch.zeros(1)
    return lambda: bump(count.numpy(), 0)


@counter
def tensor_through_data():
    count = torch.zeros(2)
    return lambda: int(count[0].data.add_(1))


@counter
def tensor_by_assigning_data():
    count = torch.zeros(1)

    def tick():
        count.data = count + 1
        return int(count)

    return tick


@counter
def gradient_of_a_tensor():
    holder = torch.zeros(1)
    holder.grad = torch.zeros(1)
    return lambda: int(holder.grad.add_(1))
