"""The manual's references match the code, and its links lead somewhere."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys

import pytest

import manual
import ortkit
import ortkit_webgpu
from manual import ROOT, read
from ortkit.plugin import hookspecs


def test_the_generated_pages_are_current_and_describe_everything():
    command = [sys.executable, ROOT / "docs" / "generate", "--check"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr


def test_the_api_page_has_what_the_public_modules_really_export():
    """The page is made by reading the source. This imports it."""
    architecture = re.search(
        r"The public API is what(.*?)export", read("docs/architecture.md"), re.S
    )
    page = read("docs/api.md")
    modules = re.findall(r"`(.*?)`", architecture[1])
    assert set(re.findall(r"(?m)^## Module `(.*)`", page)) == set(modules)
    exported = {name for module in modules for name in importlib.import_module(module).__all__}
    assert exported <= set(re.findall(r"(?m)^### (\w+)", page))


def test_the_options_page_has_every_field():
    rows = re.findall(r"(?m)^\| `(\w+)` \|", read("docs/options.md"))
    assert {field.name for field in dataclasses.fields(ortkit.Options)} <= set(rows)


def test_the_hooks_page_has_exactly_the_hooks_and_their_arguments():
    hooks = {
        f"{name}({', '.join(inspect.signature(hook).parameters)})"
        for name, hook in vars(hookspecs).items()
        if name.startswith("ortkit_")
    }
    assert set(re.findall(r"(?m)^\| `(ortkit_.*?)`", read("docs/hooks.md"))) == hooks


def test_the_webgpu_page_names_every_option():
    keys = ortkit_webgpu.ortkit_provider_info().option_keys
    assert [key for key in keys if f"`{key}`" not in read("docs/webgpu.md")] == []


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
