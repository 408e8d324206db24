import json
from dataclasses import dataclass

import pytest

import graphs
from ortkit.cli import main


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} in JSON"))


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Ran(status, *capfd.readouterr())

    return run


@pytest.fixture
def model_file(tmp_path):
    return graphs.save(graphs.double(), tmp_path / "model.onnx")
