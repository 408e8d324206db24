"""Tests of what a load may involve: a cache, a chain of providers, and another plugin's memory."""

from pathlib import Path

import numpy as np

from ortkit.device import Device, provider_of
from ortkit.engine import Engine
from ortkit.errors import ProviderError
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.session import model_of
from ortkit.testing import _samples
from ortkit.testing._base import Base
from ortkit.testing._expect import expect, expect_data, expect_refusal
from ortkit.testing._samples import affine, affine_model, partly_rare, partly_rare_model, rows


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
