"""Provider plugins made for tests. They compute on the real CPU provider."""

import dataclasses
import sys
import textwrap
from types import SimpleNamespace

from ortkit.plugin import HOST_MEMORY, ProviderInfo, hookimpl

PINNED = dataclasses.replace(HOST_MEMORY, name="Pinned", pinned=True)


def plugin(*hooks, **info):
    """A plugin of these functions, with an ortkit_provider_info made from `info`."""
    fields = {"name": "test", "runtime_name": "CPUExecutionProvider", "api_version": 1, **info}

    def ortkit_provider_info():
        return ProviderInfo(**fields)

    return SimpleNamespace(**{h.__name__: hookimpl(h) for h in (ortkit_provider_info, *hooks)})


def installer(folder, monkeypatch, group):
    """A function that installs a distribution with one entry point in `group`, as pip would."""
    monkeypatch.syspath_prepend(folder)

    def install(distribution, source, name="outside", groups=(group,)):
        (folder / f"{distribution}.py").write_text(textwrap.dedent(source))
        info = folder / f"{distribution}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        entries = "".join(f"[{group}]\n{name} = {distribution}\n" for group in groups)
        (info / "entry_points.txt").write_text(entries)
        monkeypatch.delitem(sys.modules, distribution, raising=False)

    return install
