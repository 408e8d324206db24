"""Device and Tensor: a provider's memory as users see it, behind checked calls."""

from ortkit.device.device import Device, provider_of
from ortkit.device.tensor import Tensor, buffer_of, is_on_device

__all__ = ["Device", "Tensor", "buffer_of", "is_on_device", "provider_of"]
