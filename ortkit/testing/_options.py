"""Tests that each option takes effect or is accounted for."""

from typing import Any

import numpy as np
import pytest

from ortkit.device import Device, provider_of
from ortkit.engine import Engine
from ortkit.errors import ProviderError, TensorError
from ortkit.session import Session
from ortkit.testing._base import Base
from ortkit.testing._expect import expect, expect_data, expect_refusal
from ortkit.testing._memory_info import check_placed
from ortkit.testing._samples import affine, affine_model, rows

_OPTIONS = {
    "intra_threads": 2,
    "inter_threads": 2,
    "spin": False,
    "mem_arena": False,
    "arena_limit": 2**30,
    "arena_extend": "exact",
    "optimization": "none",
    "pinned": True,
    "cpu_fallback": False,
    "capture_graph": True,
}


class OptionTests(Base):
    @pytest.mark.parametrize(("name", "value"), _OPTIONS.items())
    def test_option_is_honoured_or_refused(
        self, engine: Engine, device: Device, name: str, value: Any
    ) -> None:
        changes = {name: value, "dims": {"n": len(rows())}}  # graph capture needs fixed shapes
        # An option that cannot be applied is reported if `provider` is a list, and else refused.
        listed = self._settings(**changes)
        listed["provider"] = [self.provider]
        session = self._working(engine.session(affine_model(), **listed))
        if name in session.unapplied:
            expect(session.unapplied[name], f"{name} is unapplied, and no reason is given.")
            with expect_refusal(f"An unapplied {name}", ProviderError):
                self._open(engine, **changes)
        else:
            expect(
                getattr(session.options, name) == value,
                f"{name}={value!r} is silently ignored. Apply it, or list it in "
                "SessionConfig.unapplied.",
            )
        self._expect_fresh_results(session, f"Under {name}={value!r}")

    def test_tuning_choices_can_be_honoured(self, engine: Engine, device: Device) -> None:
        choices = provider_of(device).tuning_choices(device.info.device_id)
        for changes in ({}, *(choice.changes for choice in choices)):
            own = {
                **self.options.get("provider_options", {}),
                **changes.get("provider_options", {}),
            }
            session = self._open(engine, **{**changes, "provider_options": own})
            self._expect_fresh_results(session, f"Under the tuning choice {dict(changes)}")

    def test_pinned_memory_is_host_memory_or_refused(self, engine: Engine, device: Device) -> None:
        try:
            pinned = device.empty(rows().shape, np.float32, pinned=True)
        except TensorError:
            with expect_refusal("pinned=True, where there is no pinned memory,", ProviderError):
                self._open(engine, pinned=True)
            return
        check_placed(pinned, host_readable=True)
        pinned.copy_from(self._filled(device, rows()))
        expect_data(pinned.view(), rows(), "A copy into pinned memory")
        outputs = self._open(engine).run({"x": pinned})
        expect_data(outputs["y"], affine(rows()), "A run from pinned memory")

    def test_memory_can_be_given_back(self, session: Session) -> None:
        kept = session.run_tensors({"x": self._rows(1000)})["y"]
        session.shrink_memory()
        self._expect_fresh_results(session, "After shrink_memory")
        expect_data(kept, affine(self._rows(1000)), "An output, after shrink_memory")

    def _expect_fresh_results(self, session: Session, when: str) -> None:
        x = self._filled(session.device, rows())
        binding = session.bind({"x": x})
        for seed in range(4):  # a graph is captured only after the first runs
            x.copy_from(rows(seed=seed))
            binding.run()
            expect_data(binding.outputs["y"], affine(rows(seed=seed)), f"{when}, a binding")
        expect_data(session.run({"x": rows()})["y"], affine(rows()), f"{when}, run")
