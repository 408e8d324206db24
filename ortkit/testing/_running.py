"""Tests of every way to run a model, from one thread and from several."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pytest

from ortkit.device import Device, Tensor, provider_of
from ortkit.engine import Engine
from ortkit.errors import LimitError
from ortkit.memory.dtypes import Array
from ortkit.model.source import locate
from ortkit.session import Session
from ortkit.session.hook_context import HookContext
from ortkit.testing import _samples
from ortkit.testing._base import Base
from ortkit.testing._exchange import REQUIRED_DTYPES
from ortkit.testing._expect import expect, expect_data
from ortkit.testing._samples import affine, affine_model, doubling_model, rows

_THREADS, _ROUNDS = 4, 15


_BEYOND_32_BITS = {"int64": 2**40 + 1, "float64": 1 + 2**-40}


class RunTests(Base):
    @pytest.mark.filterwarnings("ignore:.*supports none of the nodes")
    def test_the_provider_does_the_work(self, engine: Engine, device: Device) -> None:
        session = self._open(engine)
        expect(session.device == device, f"The session is on {session.device}, not {device}.")
        expect_data(session.run({"x": rows()})["y"], affine(rows()), "A first run")
        if provider_of(device).compiles:
            check_all_bits_count(lambda model: engine.session(model, **self._settings()))

    def test_run_takes_arrays_and_tensors(self, engine: Engine, device: Device) -> None:
        session = self._open(engine, _samples.forked_model())
        for count in (3, 1, 50):
            x = self._rows(count)
            for feed in (x, device.from_host(x), self._filled(device, x)):
                outputs = session.run({"x": feed})
                for name, wanted in _samples.forked(x).items():
                    what = f"Output {name!r} of a run on {type(feed).__name__}"
                    # ONNX leaves the sign of a zero open. Adding zero makes it positive.
                    expect_data(outputs[name] + 0, wanted + 0, what)

    def test_results_belong_to_the_caller(self, session: Session) -> None:
        feeds = [{"x": rows(seed=seed)} for seed in range(3)]
        results = [(session.run(feed), session.run_tensors(feed)) for feed in feeds]
        for feed, (arrays, tensors) in zip(feeds, results, strict=True):
            expect_data(arrays["y"], affine(feed["x"]), "run, after later runs")
            expect_data(tensors["y"], affine(feed["x"]), "run_tensors, after later runs")

    def test_run_tensors_chains_on_the_device(self, engine: Engine, session: Session) -> None:
        middle = session.run_tensors({"x": rows()})["y"]
        expect(middle.device == session.device, f"run_tensors gave {middle}.")
        last = self._open(engine).run_tensors({"x": middle})["y"]
        expect_data(last, affine(affine(rows())), "Two chained sessions")
        expect_data(middle, affine(rows()), "An input, after its run")

    @pytest.mark.filterwarnings("ignore:.*supports none of the nodes")
    @pytest.mark.parametrize("dtype", REQUIRED_DTYPES)
    def test_dtype_survives_a_run(self, engine: Engine, device: Device, dtype: str) -> None:
        session = engine.session(_samples.identity_model(dtype), **self._settings())
        # With memory of its own, the provider still makes the copies.
        if device.memory_info.host_readable and session.provider not in session.placement():
            pytest.skip(f"It does not run Identity on {dtype}.")
        x = (rows() % 3).astype(dtype)
        expect_data(session.run({"x": device.from_host(x)})["y"], x, "Identity of a Tensor")
        expect_data(session.run_tensors({"x": x})["y"], x, "Identity into a Tensor")

    def test_pointers_can_be_run_from_and_into(self, session: Session, device: Device) -> None:
        x, y = self._filled(device, rows()), self._filled(device, rows())
        session.bind({"x": self._borrowed(x, x)}, out={"y": self._borrowed(y, y)}).run()
        expect_data(y, affine(rows()), "A binding of raw pointers")

    @pytest.mark.parametrize("target", ["host", "device", "omitted"])
    @pytest.mark.parametrize("source", ["host", "device"])
    def test_binding_reads_fresh_data(
        self, session: Session, device: Device, source: str, target: str
    ) -> None:
        def buffer(where: str) -> Array | Tensor:
            return rows() if where == "host" else self._filled(device, rows())

        x, out = buffer(source), {} if target == "omitted" else {"y": buffer(target)}
        binding = session.bind({"x": x}, out=out)
        for seed in range(1, 5):
            fresh = rows(seed=seed)
            if isinstance(x, Tensor):
                x.copy_from(fresh)
            else:
                np.copyto(x, fresh)
            binding.run()
            expect_data((out or binding.outputs)["y"], affine(fresh), f"Run {seed} of a binding")

    def test_scratchpad_follows_changing_shapes(self, session: Session, device: Device) -> None:
        pad = session.scratchpad()
        for seed, count in enumerate((2, 2, 40, 1, 40)):
            x = self._rows(count, seed)
            feed = device.from_host(x) if seed % 2 else x
            expect_data(pad.run({"x": feed})["y"], affine(x), f"A scratchpad run of {count} rows")

    def test_pool_answers_each_request(self, engine: Engine, device: Device) -> None:
        requests = [{"x": self._rows(1 + seed % 3, seed)} for seed in range(_ROUNDS)]
        with engine.pool(_samples.affine_model(), **self._settings(pool_size=2)) as pool:
            self._working(pool.sessions[0])
            for request, outputs in zip(requests, pool.map(requests), strict=True):
                expect_data(outputs["y"], affine(request["x"]), "A pool's result")

    @pytest.mark.parametrize("sessions", ["shared", "separate"])
    def test_threads_run_and_copy_at_once(
        self, engine: Engine, session: Session, sessions: str, request: pytest.FixtureRequest
    ) -> None:
        """A crash here means that ProviderInfo.concurrency promises too much."""
        if provider_of(session.device).compiles:
            check_overlapping_runs(session)

        def work(thread: int) -> None:
            mine = session if sessions == "shared" else self._open(engine)
            for turn in range(_ROUNDS):
                x = self._rows(1 + thread, thread * _ROUNDS + turn)
                y = mine.run_tensors({"x": mine.device.from_host(x)})["y"]
                expect_data(y, affine(x), "run_tensors, beside other threads")
                expect_data(mine.run({"x": x})["y"], affine(x), "run, beside other threads")

        # Python lets a thread run for 5 ms on end, which would hide a race in a plugin's own code.
        request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(work, range(_THREADS)))


def check_all_bits_count(load: Callable[[bytes], Session]) -> None:
    """Many SDKs quietly compute in 32 bits."""
    for dtype, value in _BEYOND_32_BITS.items():
        x = np.full(rows().shape, value, dtype)
        with suppress(LimitError):  # which is as safe as refusing the node
            expect(
                np.array_equal(load(doubling_model(dtype)).run({"x": x})["y"], x + x),
                f"Lost bits: it does not add {dtype} in 64 bits. Refuse such nodes in "
                "ortkit_supports, or such feeds with a LimitError.",
            )


def check_overlapping_runs(session: Session) -> None:
    """A race would show a shared buffer only by chance, so this calls the SDK's own functions."""
    concurrency = provider_of(session.device).info.concurrency
    if concurrency == "process":
        return
    first = _compiled(session)
    others = {"another session": _compiled(session)}
    if concurrency == "shared":
        others["another thread"] = first
    for where, other in others.items():
        kept = first({"x": rows()})["y"]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(other, {"x": rows(seed=1)}).result()
        expect(
            np.array_equal(kept, affine(rows())),
            f"Shared buffer: a run in {where} overwrites a result, so concurrency={concurrency!r} "
            "promises too much.",
        )


def _compiled(session: Session) -> Callable[[dict[str, Any]], Any]:
    device, options = session.device, session.options.replace(dims={})
    with HookContext(locate(affine_model(count=len(rows()))), device, options, {}) as context:
        arguments = context.arguments(device, options)
        return provider_of(device).compile(device.info.device_id, options, arguments)
