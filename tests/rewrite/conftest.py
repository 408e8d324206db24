import pytest

from ortkit.model.source import locate
from ortkit.rewrite.fusion import rewriting
from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.passes.float16 import Float16
from ortkit.rewrite.target import Target
from ortkit.rewrite.working import WorkingModel

CPU = Target("CPUExecutionProvider", None, None)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of entries, which starts empty in each test."""
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fused"


@pytest.fixture
def lower(engine, tmp_path):
    """Gives the pass, and the model that it makes. Calibration samples choose int8."""

    def lower(proto, calibration=None, *, fused=False):
        working = WorkingModel.copy_of(locate(proto), tmp_path)
        working = rewriting.fuse(working, CPU) if fused else working

        def run(version):
            return map(engine.session(version.source, provider="cpu").run, calibration)

        lowering = Int8(working, run) if calibration else Float16(working)
        return lowering, lowering.apply(dict.fromkeys(lowering.layers, 0))

    return lower
