"""Every code sample in the manual is run or, if it installs things, checked."""

import os
import re
import tomllib

import pytest

import manual
import reader
from manual import ROOT, Sample

follow = reader.follow
each_page = pytest.mark.parametrize("page", manual.PAGES)

EXTRAS = tomllib.loads(manual.read("pyproject.toml"))["project"]["optional-dependencies"]
OUTPUT = ("text", "markdown")
# These set a machine up, or start a script of the repository's, which CI or another test runs.
SET_UP = (".", "apt-get", "export", "micromamba", "optimum-cli", "pip", "unshare")
LAUNCHERS = (".ci/wine", "bash", "pytest", "python", "python3")
CHECKS = ("lint-imports", "mkdocs", "mypy", "ruff")  # .ci/lint runs these


@pytest.mark.parametrize("samples", list(manual.walks()))
def test_a_reader_can_follow(samples, follow, request):
    for address in re.findall(r"hf://[\w@./-]+", " ".join(sample.text for sample in samples)):
        request.getfixturevalue("hub_model")(address)
    if any("import ortkit_npu" in sample.text for sample in samples) and "CI" not in os.environ:
        pytest.importorskip("onnxruntime_qnn")  # .ci/webgpu installs it
    follow(samples)


def fault(sample, others=()):
    """Why no test would notice if this sample went wrong, or what is wrong with it."""
    if sample.kind in OUTPUT:
        is_code = re.match(r"(\$ )?(ortkit|pip|python|import) [a-z]", sample.text)
        return is_code and "this is code: give its language"
    if sample.file_name and sample.kind == "python":
        module = sample.file_name.removesuffix(".py")
        users = (other for other in others if other.file_name != sample.file_name)
        return not any(module in user.text for user in users) and "no sample uses this file"
    if manual.is_run(sample) or (sample.page, sample.kind) == ("docs/api.md", "pycon"):
        return None  # test_docstrings.py runs the latter
    if sample.kind != "command":
        return f"no test runs {sample.kind} blocks"
    return command_fault(sample.words)


def command_fault(words):
    if words[0] not in SET_UP + LAUNCHERS + CHECKS or words[1:3] == ["-m", "ortkit"]:
        return "no test runs this command"
    text = " ".join(words)
    if re.search(r"^pip install .*(?<= )ortkit\b(?!\S* @)", text):
        return "ortkit is not on PyPI"
    for extras in re.findall(r"(?: \.|ortkit)\[(.*?)\]", text):
        if unknown := set(extras.split(",")) - EXTRAS.keys():
            return f"there is no extra {unknown}"
    paths = re.findall(r"(?:\.ci|benchmarks|docs|examples|tests)/[\w./-]*|(?<= )\w+\.py", text)
    return next((f"there is no {path}" for path in paths if not (ROOT / path).exists()), None)


@each_page
def test_no_sample_escapes(page):
    samples = manual.samples(page)
    assert {str(sample): why for sample in samples if (why := fault(sample, samples))} == {}


def test_the_examples_say_truly_what_to_install():
    scripts = "".join(map(manual.read, ROOT.glob("examples/*.py")))
    commands = [Sample("", 1, "command", line) for line in re.findall("pip install .*", scripts)]
    assert commands
    assert not any(command_fault(command.words) for command in commands)


@pytest.mark.parametrize("job", manual.JOBS)
def test_each_job_follows_its_pages(job):
    test = manual.read(manual.JOBS[job])
    assert f'walks("{job}")' in test or "README.md" in test


@pytest.mark.parametrize(
    ("kind", "text", "why"),
    [
        ("bash", "ortkit doctor\n", "no test runs bash"),
        ("text", "ortkit bench --demo\n", "this is code"),
        ("python", "# unused.py\n", "no sample uses"),
        ("command", "onnxsim model.onnx", "no test runs this"),
        ("command", 'pip install ".[cpu,gpu]"', "no extra {'gpu'}"),
        ("command", 'pip install "ortkit[cpu]"', "not on PyPI"),
        ("command", "python examples/absent.py", "no examples/absent.py"),
    ],
)
def test_a_sample_that_would_escape_is_noticed(kind, text, why):
    assert why in fault(Sample("README.md", 1, kind, text))


@pytest.mark.parametrize(
    ("kind", "text", "error"),
    [
        ("python", "print(1 + 1)  # 3\n", AssertionError),
        ("toml", "threads = 2\n", ValueError),
        ("json", '{"absent": [1]}\n', AssertionError),
        ("command", "ortkit bench model.onnx --absent", AssertionError),
    ],
)
def test_a_wrong_sample_fails_and_says_where_it_is(follow, kind, text, error):
    with pytest.raises(error, match=r"In the sample at README\.md:7"):
        follow([Sample("README.md", 7, kind, text)])
