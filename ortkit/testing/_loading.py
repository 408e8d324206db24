"""Tests of a load: its cache, its chain of providers, and whether each option takes effect."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest

from ortkit.device import Device, provider_of
from ortkit.engine import Engine
from ortkit.errors import ProviderError, TensorError
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.session import Session, model_of
from ortkit.testing import _samples
from ortkit.testing._base import Base
from ortkit.testing._expect import check_placed, expect, expect_data, expect_refusal
from ortkit.testing._samples import affine, affine_model, partly_rare, partly_rare_model, rows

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


class LoadTests(Base):
    def test_a_second_load_reuses_the_cache(
        self, engine: Engine, device: Device, cache_folder: Path
    ) -> None:
        self._expect_load(engine, "The first load")
        written = _files(cache_folder)
        self._expect_load(engine, "The second load")
        expect(
            _files(cache_folder) == written,
            "Unused cache: the second load wrote to cache_dir again, or could not load what the "
            "first had written. Reuse the files that are there.",
        )

    def test_a_changed_model_is_loaded_anew(
        self, engine: Engine, device: Device, tmp_path: Path
    ) -> None:
        path = tmp_path / "model.onnx"
        for scale in (2, 3, 2):
            path.write_bytes(affine_model(scale))
            with self._open(engine, path) as session:
                what = "Stale cache, or wrong results, after the file's weights changed"
                expect_data(session.run({"x": rows()})["y"], affine(rows(), scale), what)

    def test_a_damaged_cache_is_rebuilt(
        self, engine: Engine, device: Device, cache_folder: Path
    ) -> None:
        self._expect_load(engine, "The first load")
        for file in _files(cache_folder):
            data = file.read_bytes()
            file.unlink()  # it may be read-only
            file.write_bytes(data[: len(data) // 2])
        self._expect_load(engine, "A load after the cache was damaged")

    def test_external_weights_are_loaded(
        self, engine: Engine, device: Device, tmp_path: Path
    ) -> None:
        session = self._open(engine, _samples.save_with_external_weights(tmp_path / "model.onnx"))
        found = session.run({"x": rows()})["positive"]
        expect_data(found + 0, _samples.forked(rows())["positive"] + 0, "With external weights")

    def test_a_model_is_loaded_in_pieces(self, engine: Engine, device: Device) -> None:
        session = self._open(engine, _samples.interrupted_model(), cpu_nodes=["Abs"])
        expect_data(session.run({"x": rows()})["y"], affine(rows()), "With a node on the CPU")

    def test_nodes_that_it_lacks_go_down_the_chain(self, engine: Engine, device: Device) -> None:
        session = self._open(engine, partly_rare_model())
        expect_data(session.run({"x": rows()})["y"], partly_rare(rows()), "A model that is shared")
        model = model_of(session)
        known = {*model.provider_names, CPU_RUNTIME_NAME}
        expect(
            known.issuperset(model.native.providers),
            f"Hidden provider: it attaches {set(model.native.providers) - known} itself. Name that "
            "in SessionConfig.then, so that its lock and settings apply.",
        )
        if model.native.cpu_nodes and CPU_RUNTIME_NAME not in model.provider_names:
            with expect_refusal("A node on the CPU, under cpu_fallback=False,", ProviderError):
                self._open(engine, partly_rare_model(), cpu_fallback=False)

    def test_tensors_are_shared_with_the_owner_of_its_memory(
        self, engine: Engine, device: Device
    ) -> None:
        owner = device
        if name := provider_of(device).info.memory_from:
            owner = engine.device(f"{name}:{device.info.device_id}")
        expect(
            owner.memory_info == device.memory_info,
            f"False memory info: memory_from is {name!r}, and its memory is not that plugin's. "
            "Leave out ortkit_memory_info.",
        )
        x = owner.empty(rows().shape, np.float32)
        x.copy_from(rows())
        y = self._open(engine).run_tensors({"x": x})["y"]
        expect(y.to(owner).data_ptr == y.data_ptr, f"Hidden copy: on the way to {owner.name}.")
        expect_data(y.to(owner), affine(rows()), f"A run on a tensor of {owner.name}")

    def _expect_load(self, engine: Engine, which: str) -> None:
        with self._open(engine) as session:
            expect_data(session.run({"x": rows()})["y"], affine(rows()), which)


def _files(folder: Path) -> dict[Path, int]:
    """What the providers have written, each with when."""
    files = (path for path in folder.glob("*/*/*/**/*") if path.is_file())
    return {file: file.stat().st_mtime_ns for file in files}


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
