"""Ray probes outside addresses as it starts, so it may run only where there is no outside."""

import socket
import sys

import pytest


def require_ray():
    """The ray module. Skips the test unless the only network interface is loopback."""
    if sys.platform != "linux" or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray runs only in a network namespace with nothing but loopback: see .ci/ray")
    return pytest.importorskip("ray")
