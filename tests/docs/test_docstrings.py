"""The examples in docstrings, which the API reference repeats, give what they show."""

import doctest
import importlib

import numpy as np
import pytest

import manual
import ortkit

MODULES = [
    ".".join(path.relative_to(manual.ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(manual.ROOT.glob("ortkit/**/*.py"))
    if ">>> " in manual.read(path)
]


@pytest.mark.parametrize("module", MODULES)
def test_examples(module, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = manual.samples("docs/getting-started.md")
    exec(next(sample.text for sample in samples if "onnx.save" in sample.text), {})
    session = engine.session("model.onnx", provider="cpu")
    names = {"np": np, "ortkit": ortkit, "engine": engine, "session": session}
    failed, attempted = doctest.testmod(importlib.import_module(module), extraglobs=names)
    assert attempted
    assert not failed
