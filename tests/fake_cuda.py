"""NVIDIA drivers that are old, broken or alone, for the probe to find through the real bindings.

Everything else is tested on mock_cuda, which is a whole installation and always starts.
"""

import ctypes
import shutil
import subprocess

import pytest

_DRIVER = """
#include <stdio.h>
#include <string.h>
int cuInit(int flags) { return INIT_STATUS ? INIT_STATUS : DEVICES ? 0 : 100; }
int cuDriverGetVersion(int *out) { return *out = VERSION, 0; }
int cuDeviceGetCount(int *out) { return *out = DEVICES, 0; }
int cuDeviceGet(int *out, int index) { return *out = index, 0; }
int cuDeviceGetName(char *out, int size, int id) { return sprintf(out, "Fake GPU %d", id), 0; }

#define OFFER(function) if (HAS_FUNCTIONS && !strcmp(name, #function)) *out = function
int cuGetProcAddress_v2(const char *name, void **out, int version, long flags, void *status) {
    *out = strcmp(name, "cuGetProcAddress") ? NULL : cuGetProcAddress_v2;
    OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuDeviceGetCount);
    OFFER(cuDeviceGet); OFFER(cuDeviceGetName);
    return 0;
}
"""


def build_library(path, source=""):
    if not shutil.which("cc"):
        pytest.skip("There is no C compiler to build a fake library with.")
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c", "-"]
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(command, input=source, text=True, check=True)


def build_driver(folder, devices=1, version=13000, init_status=0, has_functions=True):
    """A process finds it if `folder` is on its LD_LIBRARY_PATH."""
    constants = f"enum {{ DEVICES = {devices}, VERSION = {version}, INIT_STATUS = {init_status}, "
    constants += f"HAS_FUNCTIONS = {has_functions:d} }};"
    build_library(folder / "libcuda.so.1", constants + _DRIVER)


def has_a_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False
