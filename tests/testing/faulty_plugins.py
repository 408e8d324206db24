"""Plugins with one fault each, and the suite turned on each. test_conformance.py runs this file."""

import ctypes
import dataclasses

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import ortkit_webgpu
from ortkit.errors import TensorError
from ortkit.plugin import (
    HOST_MEMORY,
    Buffer,
    MemoryInfo,
    ProviderInfo,
    SessionConfig,
    TuningChoice,
    Unavailable,
    hookimpl,
    import_host_dlpack,
    import_host_pointer,
    to_capsule,
)
from ortkit.testing import ProviderConformance


class Minimal:
    @hookimpl
    def ortkit_provider_info(self):
        return ProviderInfo(name="sample", runtime_name="CPUExecutionProvider", api_version=1)


class OffersWhatItLacks(Minimal):
    @hookimpl
    def ortkit_tuning_choices(self):
        return [TuningChoice({"pinned": True})]


class TakesNoNode(Minimal):
    @hookimpl
    def ortkit_provider_info(self):
        return ProviderInfo(name="sample", runtime_name="AzureExecutionProvider", api_version=1)


class CachesByFileName(Minimal):
    @hookimpl
    def ortkit_prepare_model(self, model):
        compiled = model.source.with_suffix(".compiled")
        if not compiled.exists():
            compiled.write_bytes(model.source.read_bytes())
        return compiled


class CompilesEveryTime(Minimal):
    @hookimpl
    def ortkit_prepare_model(self, model, cache_dir):
        compiled = cache_dir / f"{len(list(cache_dir.iterdir()))}.onnx"
        compiled.write_bytes(model.source)
        return compiled


class HidesAProvider(Minimal):
    @hookimpl
    def ortkit_attach(self, session_options):
        session_options.add_provider("AzureExecutionProvider", {})


class MemoryIsNotShared(Minimal):
    @hookimpl
    def ortkit_provider_info(self):
        return dataclasses.replace(super().ortkit_provider_info(), memory_from="cpu")

    @hookimpl
    def ortkit_memory_info(self):
        return dataclasses.replace(HOST_MEMORY, name="Own")

    @hookimpl
    def ortkit_allocate(self): ...

    @hookimpl
    def ortkit_import_host(self): ...


class HostImportCopies(Minimal):
    @hookimpl
    def ortkit_import_host(self, array):
        return Buffer.from_array(array.copy())


class DLPackImportCopies(Minimal):
    @hookimpl
    def ortkit_import_dlpack(self, source):
        return import_host_dlpack(source, copy=True)


class DLPackImportNeverCopies(Minimal):
    @hookimpl
    def ortkit_import_dlpack(self, source, copy):
        return import_host_dlpack(source, None if copy else copy)


class PointerImportCopies(Minimal):
    @hookimpl
    def ortkit_import_pointer(self, address, spec, owner, kind):
        if kind is None:
            return Buffer.from_array(import_host_pointer(address, spec, owner).read().copy())
        return None


class PointerOwnerDropped(Minimal):
    @hookimpl
    def ortkit_import_pointer(self, address, spec, kind):
        return None if kind else Buffer.from_address(address, spec, None)


class PointerOwnerLeaked(Minimal):
    def __init__(self):
        self.owners = []

    @hookimpl
    def ortkit_import_pointer(self, owner):
        self.owners.append(owner)


class HostOwnerDropped(Minimal):
    @hookimpl
    def ortkit_import_host(self, array):
        return without_owner(Buffer.from_array(array))


class DLPackOwnerDropped(Minimal):
    @hookimpl
    def ortkit_import_dlpack(self, source, copy):
        return without_owner(import_host_dlpack(source, copy))


class AllocationOwnerDropped(Minimal):
    @hookimpl
    def ortkit_allocate(self, spec):
        return without_owner(Buffer.allocate(spec))


class ExportFlipsTheLastBit(Minimal):
    @hookimpl
    def ortkit_export_host(self, buffer, out):
        np.copyto(out, buffer.read())
        out.reshape(-1).view(np.uint8)[-1:] ^= 1


class ExportStopsAtOneMebibyte(Minimal):
    @hookimpl
    def ortkit_export_host(self, buffer, out):
        out[...] = np.zeros((), out.dtype)
        ctypes.memmove(out.ctypes.data, buffer.address, min(buffer.nbytes, 2**20))


class ReadableMemoryIsUnmapped(Minimal):
    @hookimpl
    def ortkit_allocate(self, spec):
        return Buffer.from_address(0x2000, spec, None)


class HostMemoryPosesAsDevice(Minimal):
    memory = MemoryInfo(name="Device")

    @hookimpl
    def ortkit_memory_info(self):
        return self.memory

    @hookimpl
    def ortkit_allocate(self, spec):
        return Buffer.from_value(Buffer.allocate(spec).value, self.memory)


class HostMemoryHasDeviceLabel(Minimal):
    @hookimpl
    def ortkit_memory_info(self):
        return dataclasses.replace(HOST_MEMORY, dlpack_type=2)


class OptionIgnored(Minimal):
    @hookimpl
    def ortkit_session_config(self):
        return SessionConfig(intra_threads=1, inter_threads=1)


class RefusesMemory(Minimal):
    @hookimpl
    def ortkit_allocate(self):
        raise TensorError("Not supported.")


class RefusesPointers(Minimal):
    @hookimpl
    def ortkit_import_pointer(self):
        raise TensorError("Not supported.")


class HasNoDevice(Minimal):
    @hookimpl
    def ortkit_probe(self):
        return Unavailable("There is no device")


class OnDevice:
    """WebGPU's hooks, for faults that need real memory that the host cannot read."""

    def __init__(self):
        for name, hook in vars(ortkit_webgpu).items():
            if hasattr(hook, "ortkit_impl") and not hasattr(self, name):
                setattr(self, name, hook)


class DeviceMemoryPosesAsHost(OnDevice):
    @hookimpl
    def ortkit_memory_info(self):
        return HOST_MEMORY

    @hookimpl
    def ortkit_allocate(self, spec):
        return Buffer.from_value(ortkit_webgpu.ortkit_allocate(spec).value, HOST_MEMORY)


class DeviceBytesSwappedBothWays(OnDevice):
    @hookimpl
    def ortkit_copy(self, source, target):
        if source.storage is not None:
            source = Buffer.from_array(source.read().byteswap())
        ortkit_webgpu.ortkit_copy(source, target)
        if target.storage is not None:
            target.storage.byteswap(inplace=True)


class DeviceExportCopies(OnDevice):
    @hookimpl
    def ortkit_export_dlpack(self, buffer, versioned):
        copy = Buffer.allocate(buffer.spec)
        ortkit_webgpu.ortkit_copy(buffer, copy)
        return to_capsule(copy, versioned)


class DevicePointerOwnerDropped(OnDevice):
    @hookimpl
    def ortkit_import_pointer(self, address, spec, kind):
        return ortkit_webgpu.ortkit_import_pointer(address, spec, None, kind)


class OwnSdk:
    """A sound provider on onnx's reference evaluator, whose subclasses each spoil one thing."""

    concurrency = "session"

    @hookimpl
    def ortkit_provider_info(self):
        return ProviderInfo(name="sample", api_version=1, concurrency=self.concurrency)

    @hookimpl
    def ortkit_compile(self, model, cache_dir):
        evaluator = ReferenceEvaluator(self.read(model.source, cache_dir))
        names, memory = evaluator.output_names, {}
        return lambda feeds: dict(zip(names, self.run(evaluator, feeds, memory), strict=True))

    def read(self, source, cache_dir):
        return source if isinstance(source, bytes) else str(source)

    def run(self, evaluator, feeds, memory):
        """Each session reuses its buffers, as it may."""
        results = []
        for index, result in enumerate(evaluator.run(None, feeds)):
            results.append(memory.setdefault((index, result.shape, result.dtype), result.copy()))
            np.copyto(results[-1], result)
        return results


class ThreadsShareBuffers(OwnSdk):
    concurrency = "shared"


class SessionsShareBuffers(OwnSdk):
    def __init__(self):
        self.memory = {}

    def run(self, evaluator, feeds, memory):
        return super().run(evaluator, feeds, self.memory)


class SwapsOutputs(OwnSdk):
    def run(self, evaluator, feeds, memory):
        return evaluator.run(None, feeds)[::-1]


class KeepsItsFirstShape(OwnSdk):
    def run(self, evaluator, feeds, memory):
        return evaluator.run(None, {"x": np.resize(feeds["x"], (3, 4))})


class KeepsItsFirstAnswer(OwnSdk):
    def run(self, evaluator, feeds, memory):
        return memory.setdefault("answer", evaluator.run(None, feeds))


class ComputesIn32Bits(OwnSdk):
    def run(self, evaluator, feeds, memory):
        return [y.astype(f"{y.dtype.kind}4").astype(y.dtype) for y in evaluator.run(None, feeds)]


class WritesToItsInputs(OwnSdk):
    def run(self, evaluator, feeds, memory):
        results = evaluator.run(None, feeds)
        ctypes.memset(feeds["x"].ctypes.data, 0, feeds["x"].nbytes)
        return results


class ClaimsEveryNode(OwnSdk):
    def read(self, source, cache_dir):
        if b"Compress" in source:
            raise NotImplementedError("Compress")
        return source


class LosesExternalWeights(OwnSdk):
    def read(self, source, cache_dir):
        return source.read_bytes()


class SavesEveryTime(OwnSdk):
    def read(self, source, cache_dir):
        (cache_dir / f"{len(list(cache_dir.iterdir()))}.bin").write_bytes(source)
        return source


def without_owner(buffer):
    return Buffer.from_address(buffer.address, buffer.spec, None)


def suite_for(plugin_class):
    marks = [pytest.mark.webgpu] if issubclass(plugin_class, OnDevice) else []
    settings = {"provider": "sample", "plugin": plugin_class(), "pytestmark": marks}
    return type(f"Test{plugin_class.__name__}", (ProviderConformance,), settings)


for _base in (Minimal, OnDevice, OwnSdk):
    for _plugin in (_base, *_base.__subclasses__()):
        globals()[f"Test{_plugin.__name__}"] = suite_for(_plugin)
