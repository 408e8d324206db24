"""Device and Tensor: a provider's memory as users see it, behind checked calls."""

from ortkit.device.device import Device
from ortkit.device.tensor import Tensor

__all__ = ["Device", "Tensor"]
