"""Seeded random walks over dtypes, shapes, layouts, routes and lifetimes."""

import functools
import gc
import weakref

import numpy as np
from hypothesis import given, settings, stateful
from hypothesis import strategies as st

import graphs
import ortkit
import routes
from ortkit.memory.dtypes import ELEMENTS, STRING
from producers import read_only, unaligned

SEEDED = settings(derandomize=True, database=None, deadline=None)
ENGINE = ortkit.Engine()
# The oldest supported runtime has no float8_e8m0fnu.
DTYPES = [e.dtype for e in ELEMENTS if e is not STRING and e.numpy_name != "float8_e8m0fnu"]
LAYOUTS = {
    "plain": lambda x: x,
    "read-only": read_only,
    "unaligned": unaligned,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()) if x.dtype.isbuiltin == 1 else x,
    "fortran": lambda x: x.copy(order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "broadcast": lambda x: np.broadcast_to(x, (2, *x.shape)),
}
IMPORTS = {
    "array": lambda x: x,
    "from_host": lambda x: ENGINE.device("cpu").from_host(x),
    "from_dlpack": lambda x: ENGINE.device("cpu").from_dlpack(x),
}


@functools.cache
def session_for(dtype):
    """Identity where the runtime has it for this dtype, and otherwise the input as the output."""
    try:
        return ENGINE.session(graphs.unary("Identity", None, dtype, opset=25), provider="cpu")
    except ortkit.ModelError:
        x = graphs.tensor("x", None, dtype)
        return ENGINE.session(graphs.model([], [x], [x], opset=25), provider="cpu")


@settings(SEEDED, max_examples=600)
@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.lists(st.integers(0, 5), max_size=4),
    layout=st.sampled_from(sorted(LAYOUTS)),
    importer=st.sampled_from(sorted(IMPORTS)),
    route=st.sampled_from(routes.ALL),
)
def test_values_arrive_whole(dtype, shape, layout, importer, route):
    values = np.random.default_rng(0).integers(0, 2, shape).astype(np.float32).astype(dtype)
    x = LAYOUTS[layout](np.asarray(values))
    try:
        (y,) = route(session_for(dtype), {"x": IMPORTS[importer](x)}).values()
    except ortkit.TensorError:
        assert (route, importer, x.flags.c_contiguous) == (routes.bind, "array", False)
    else:
        assert (y.dtype, y.shape) == (dtype, x.shape)
        assert y.astype(np.float32).tolist() == x.astype(np.float32).tolist()
        assert not np.shares_memory(x, y)


class Lifetimes(stateful.RuleBasedStateMachine):
    """Memory is alive and intact exactly while some open tensor, view or export uses it."""

    def __init__(self):
        super().__init__()
        self.cpu = ENGINE.device("cpu")
        self.sources = []
        self.users = []  # (source number, tensor or array)

    def pick(self, index):
        return self.users[index % len(self.users)]

    @stateful.rule(how=st.sampled_from(["host", "dlpack", "pointer"]))
    def create(self, how):
        source = np.full(64, len(self.sources), np.int32)
        if how == "pointer":
            tensor = self.cpu.from_pointer(source.ctypes.data, [64], np.int32, source)
        else:
            tensor = (
                self.cpu.from_host(source)
                if how == "host"
                else self.cpu.from_dlpack(source.__dlpack__())
            )
        self.users.append((len(self.sources), tensor))
        self.sources.append(weakref.ref(source))

    @stateful.precondition(lambda self: self.users)
    @stateful.rule(index=st.integers(0, 20), how=st.sampled_from(["view", "export", "reimport"]))
    def derive(self, index, how):
        number, user = self.pick(index)
        if not isinstance(user, ortkit.Tensor):
            derived = self.cpu.from_dlpack(user)
        elif how == "view":
            derived = user.view()
        elif how == "export":
            derived = np.from_dlpack(user)
        else:
            derived = self.cpu.from_dlpack(user.__dlpack__(max_version=(1, 0)))
        if np.asarray(derived).ctypes.data == self.sources[number]().ctypes.data:
            self.users.append((number, derived))

    @stateful.precondition(lambda self: self.users)
    @stateful.rule(index=st.integers(0, 20), close=st.booleans())
    def let_go(self, index, close):
        _, user = self.users.pop(index % len(self.users))
        if close and isinstance(user, ortkit.Tensor):
            user.close()
            self.closed = user  # still referenced, so only closing can have freed it

    @stateful.rule()
    def collect(self):
        gc.collect(0)

    @stateful.invariant()
    def alive_exactly_while_used(self):
        alive = {number for number, source in enumerate(self.sources) if source() is not None}
        assert alive == {number for number, _ in self.users}
        assert all((np.asarray(user) == number).all() for number, user in self.users)


TestLifetimes = Lifetimes.TestCase
TestLifetimes.settings = settings(SEEDED, max_examples=40, stateful_step_count=30)
