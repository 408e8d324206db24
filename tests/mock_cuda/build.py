"""Builds the mock for the installed onnxruntime-gpu: python tests/mock_cuda/build.py FOLDER"""

import ctypes
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from cuda.bindings import runtime as cudart

H100 = {
    "major": 9,
    "warpSize": 32,
    "multiProcessorCount": 132,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerMultiProcessor": 2048,
    "maxThreadsDim": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "totalGlobalMem": 80 * 2**30,
    "sharedMemPerBlock": 49152,
    "sharedMemPerBlockOptin": 232448,
    "sharedMemPerMultiprocessor": 233472,
}
PROPERTIES_BYTES = 1008  # the least that any version's cudaDeviceProp has


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    provider = package / "capi/libonnxruntime_providers_cuda.so"
    needed = set(re.findall(r"\[(libcu\S+)\]", output_of("readelf", "--dynamic", provider)))
    major = importlib.metadata.version("cuda-bindings").partition(".")[0]
    if f"libcudart.so.{major}" not in needed:
        sys.exit(f"The wheel is not for CUDA {major}. Install the cuda-bindings for its version.")

    (folder / "constants.cc").write_text(constants(int(major)))
    (folder / "stubs.cc").write_text(stubs(provider))
    sources = [*Path(__file__).parent.glob("*.cc"), folder / "constants.cc", folder / "stubs.cc"]
    compile_library(driver := folder / "libcuda.so.1", *sources, "-Wl,-Bsymbolic")
    # The other libraries are empty. They carry the symbol version that the provider asks for, and
    # bring in the driver, which has the functions of them all.
    for name in (needed | {"libcudnn.so.9"}) - {driver.name}:
        (versions := folder / "versions").write_text(f"{name} {{ global: *; }};")
        flags = [f"-Wl,--version-script={versions},--no-as-needed", driver, "-xc++", "/dev/null"]
        compile_library(folder / name, *flags)


def constants(major):
    properties = cudart.cudaDeviceProp()
    for name, value in H100.items():
        setattr(properties, name, value)
    layout = ctypes.string_at(properties.getPtr(), PROPERTIES_BYTES)
    return f"""#include <vector>
        extern const int CUDA_VERSION = {major * 1000};
        extern const std::vector<unsigned char> DEVICE_PROPERTIES = {{{str(list(layout))[1:-1]}}};
    """


def stubs(provider):
    """What the provider may call, and the mock lacks, succeeds and does nothing."""
    linked = re.findall(r"U (_*cu\w+)", output_of("nm", "--dynamic", "--undefined-only", provider))
    looked_up = re.findall(rb"cudnn[A-Z]\w+(?=\0)", provider.read_bytes())
    names = sorted({*linked, *(name.decode() for name in looked_up)})
    return "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in names)


def compile_library(path, *arguments):
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
    subprocess.run(["c++", *flags, *arguments], check=True)


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
