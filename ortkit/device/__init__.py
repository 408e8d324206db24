"""Device and Tensor: a provider's memory as users see it, behind checked calls."""

from ortkit.device.device import Device, Tensor, buffer_of, is_on_device, provider_of

__all__ = ["Device", "Tensor", "buffer_of", "is_on_device", "provider_of"]
