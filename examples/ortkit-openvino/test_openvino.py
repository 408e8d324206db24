import shlex
from pathlib import Path

from ortkit.cli import main
from ortkit.testing import ProviderConformance


class TestOpenVino(ProviderConformance):
    provider = "openvino"


def test_the_commands_in_the_readme():
    lines = Path(__file__).with_name("README.md").read_text(encoding="utf-8").splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("ortkit ")]
    assert {main([*command, "--iterations", "2"]) for command in commands} == {0}
