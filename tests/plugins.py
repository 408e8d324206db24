"""Provider plugins made for tests. They compute on the real CPU provider."""

import dataclasses
from types import SimpleNamespace

from ortkit.plugin import HOST_MEMORY, ProviderInfo, hookimpl

PINNED = dataclasses.replace(HOST_MEMORY, name="Pinned", pinned=True)


def plugin(*hooks, **info):
    """A plugin of these functions, with an ortkit_provider_info made from `info`."""
    fields = {"name": "test", "runtime_name": "CPUExecutionProvider", "api_version": 1, **info}

    def ortkit_provider_info():
        return ProviderInfo(**fields)

    return SimpleNamespace(**{h.__name__: hookimpl(h) for h in (ortkit_provider_info, *hooks)})
