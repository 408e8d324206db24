"""The suite fails each faulty plugin, names the fault, and survives it."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import onnxruntime
import pytest

# For each plugin: a word from the names of the tests to run, and what one of them must say.
ON_HOST = {
    "HostImportCopies": ("from_host", "Hidden copy"),
    "DLPackImportCopies": ("from_dlpack", "Hidden copy"),
    "DLPackImportNeverCopies": ("from_dlpack", "from_dlpack(copy=True), after its source changed"),
    "PointerImportCopies": ("from_pointer", "Hidden copy"),
    "PointerOwnerDropped": ("owner_lives", "Dropped owner"),
    "PointerOwnerLeaked": ("owner_lives", "Leaked owner"),
    "HostOwnerDropped": ("source_lives", "Dropped owner"),
    "DLPackOwnerDropped": ("source_lives", "Dropped owner"),
    "AllocationOwnerDropped": ("memory_info", "Dropped owner"),
    "ExportFlipsTheLastBit": ("to_numpy", "wrong bytes"),
    "ExportStopsAtOneMebibyte": ("size_survives", "wrong bytes in 3 of"),
    "ReadableMemoryIsUnmapped": ("test", "False memory info"),
    "HostMemoryPosesAsDevice": ("memory_info", "False memory info"),
    "HostMemoryHasDeviceLabel": ("memory_info", "False memory info"),
    "OptionIgnored": ("intra_threads", "intra_threads=2 is silently ignored"),
    "OffersWhatItLacks": ("tuning_choices", "cannot honour pinned"),
    "RefusesMemory": ("test", "Not supported"),
    "RefusesPointers": ("from_pointer", "Not supported"),
    "HasNoDevice": ("memory_info", "There is no device"),
    "CachesByFileName": ("changed_model", "Stale cache"),
    "CompilesEveryTime": ("second_load", "Unused cache"),
    "MemoryIsNotShared": ("owner_of_its", "its memory is not that plugin's"),
    "ThreadsShareBuffers": ("threads_run and shared", "a run in another thread"),
    "SessionsShareBuffers": ("threads_run and shared", "a run in another session"),
    "SwapsOutputs": ("run_takes", "wrong bytes"),
    "KeepsItsFirstShape": ("run_takes", "returned shape [3, 4]"),
    "KeepsItsFirstAnswer": ("belong_to", "wrong bytes"),
    "ComputesIn32Bits": ("does_the_work", "Lost bits"),
    "WritesToItsInputs": ("chains_on", "An input, after its run"),
    "ClaimsEveryNode": ("down_the_chain", "NotImplementedError"),
    "LosesExternalWeights": ("external_weights", "ortkit_compile of provider 'sample'"),
    "SavesEveryTime": ("second_load", "Unused cache"),
}
RUNS_A_MODEL = "(option or tuning or run or binding or scratchpad or pool or load or chain)"
HAS_AZURE = "AzureExecutionProvider" in onnxruntime.get_available_providers()
if HAS_AZURE:  # which takes no node
    ON_HOST["TakesNoNode"] = (RUNS_A_MODEL, "No work done")
    ON_HOST["HidesAProvider"] = ("down_the_chain", "Hidden provider")
ON_DEVICE = {
    "DeviceMemoryPosesAsHost": ("test", "False memory info"),
    "DeviceBytesSwappedBothWays": ("run_takes", "wrong bytes"),
    "DeviceExportCopies": ("dlpack_export", "must be refused"),
    "DevicePointerOwnerDropped": ("owner_lives", "Dropped owner"),
}


@functools.cache
def verdicts(marker):
    """For each plugin, the message of each test that did not pass, or None for one that did."""
    words = {name: word for name, (word, _) in (ON_HOST | ON_DEVICE).items()}
    sound = ["TestMinimal", "(TestOwnSdk and (run or work or load or cache))"]
    chosen = " or ".join([*sound, *(f"(Test{n} and {word})" for n, word in words.items())])
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        plugins = Path(__file__).with_name("faulty_plugins.py")
        options = ["-q", "--tb=no", "-m", marker, "-k", chosen, f"--junitxml={report}"]
        child = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", plugins, *options],
            capture_output=True,
            timeout=300,
        )
        assert child.returncode == pytest.ExitCode.TESTS_FAILED, child.stderr.decode()[-2000:]
        found = {}
        for case in ElementTree.parse(report).iter("testcase"):
            messages = [problem.get("message") for problem in case]
            plugin = case.get("classname").rpartition(".Test")[2]
            found.setdefault(plugin, []).extend(messages or [None])
        return found


@pytest.mark.parametrize("plugin", ["Minimal", "OwnSdk"])
def test_a_plugin_with_only_the_required_hooks_passes(plugin):
    assert set(verdicts("not webgpu")[plugin]) == {None}


@pytest.mark.parametrize("plugin", ON_HOST)
def test_fault_is_caught(plugin):
    assert ON_HOST[plugin][1] in "\n".join(filter(None, verdicts("not webgpu")[plugin]))


@pytest.mark.webgpu
@pytest.mark.parametrize("plugin", ON_DEVICE)
def test_fault_on_a_device_is_caught(plugin):
    assert ON_DEVICE[plugin][1] in "\n".join(filter(None, verdicts("webgpu")[plugin]))


@pytest.mark.parametrize(
    "plugin", ["RefusesMemory", "ReadableMemoryIsUnmapped", *["TakesNoNode"] * HAS_AZURE]
)
def test_an_unusable_plugin_passes_nothing(plugin):
    assert None not in verdicts("not webgpu")[plugin]
