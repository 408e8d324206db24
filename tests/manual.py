"""The manual's code samples: finding them, and telling what each needs in order to run.

A page is read as its reader would follow it: from the top, in one folder. Python blocks share
their variables, and a command may use a file that an earlier one wrote. `reader.py` runs them.
"""

import functools
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]

_DEVICES = "cuda|directml|webgpu|openvino|qnn"
# A provider in a list that ends with the CPU needs no device.
_NEEDS = {
    "python": {
        None: rf"""(?:provider=|then=\[|\.device\()["']({_DEVICES})""",
        "download": "hf://",
        "exports": '"(distilgpt2|whisper)/',
        "ray": r"(?m)^import ray\b",
        "torch": r"(?m)^import torch\b",
    },
    "command": {
        None: rf"(?<= )(?:cpu,)?({_DEVICES})(?::\d+)?(?= |$)",
        "download": "hf://",
        "exports": r" (distilgpt2|whisper)/",
        "slow": r"^(?:ortkit (?:optimize|tune|doctor|providers)|pytest)\b|--html",
    },
}


@dataclass(frozen=True)
class Sample:
    """A block, or one command of a shell block."""

    page: str
    line: int
    kind: str  # "command", or else the block's language
    text: str
    needs: frozenset = frozenset()
    prints: str | None = None  # what the page shows of a command whose output never varies

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file_name(self):
        """A block that starts with a comment that is a file's name is a part of that file."""
        named = re.match(r"# ([\w.-]+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def words(self):
        """A command's words, with its program's folder and its leading variables left out."""
        words = shlex.split(self.text, comments=True)
        while re.match(r"\w+=", words[0]):
            del words[0]
        return [words[0].removeprefix(".venv/bin/"), *words[1:]]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@functools.cache
def samples(page):
    found = []
    for sample in _blocks_and_commands(page, read(page)):
        if sample.kind == "text" and found and found[-1].text.startswith("ortkit inspect"):
            found[-1] = replace(found[-1], prints=sample.text)
        inherited = (earlier.needs for earlier in found if _builds_on(sample, earlier))
        found.append(replace(sample, needs=_own_needs(sample).union(*inherited)))
    return found


def _blocks_and_commands(page, markdown):
    for token in MarkdownIt().parse(markdown):
        if token.type in ("fence", "code_block"):
            first_line = token.map[0] + 2
            if token.info == "sh":
                yield from _commands(page, first_line, token.content)
            else:
                yield Sample(page, first_line, token.info or "text", token.content)


def _commands(page, first_line, script):
    for line in re.finditer(r"(?m)^[^#\n](?:\\\n|.)*", script):
        number = first_line + script.count("\n", 0, line.start())
        text = re.sub(r"\s+# .*", "", line[0].replace("\\\n", " "))
        for command in re.findall(r"""(?:'[^']*'|"[^"]*"|(?!&&).)+""", text):
            yield Sample(page, number, "command", command.strip("& "))


def _own_needs(sample):
    text = " ".join(sample.words) if sample.kind == "command" else sample.text
    return frozenset(
        need or match[1]
        for need, pattern in _NEEDS.get(sample.kind, {}).items()
        for match in re.finditer(pattern, text)
    )


def _builds_on(sample, earlier):
    if sample.kind == earlier.kind == "python":
        return True
    if earlier.file_name and f" {earlier.file_name}:" in sample.text:  # as --metric names one
        return True
    written = re.findall(r"(?:--output|--save-inputs|>) (\S+)", earlier.text)
    read_here = re.sub(r"(?:--output|--save-inputs|>) \S+", "", sample.text)
    return earlier.kind == "command" and any(name in read_here for name in written)


def is_run(sample):
    """Whether a reader's test runs it. Other commands install things, or start other suites."""
    if sample.kind != "command":
        return sample.kind in ("python", "toml", "json")
    program, *arguments = sample.words
    own_files = {other.file_name for other in samples(sample.page)}
    starts_own_file = program in ("python", "pytest") and not own_files.isdisjoint(arguments)
    return program == "ortkit" or starts_own_file


def walk(page, needs):
    """What to run of a page, to reach each of its samples that needs just these things."""
    possible = [sample for sample in samples(page) if sample.needs <= needs and is_run(sample)]
    last = max(index for index, sample in enumerate(possible) if sample.needs == needs)
    return [
        sample
        for index, sample in enumerate(possible[: last + 1])
        if sample.needs == needs
        or sample.kind != "command"
        or any(_builds_on(later, sample) for later in possible[index + 1 :])
    ]


# The jobs with an environment of their own, and the test file of each. Any other is in tests/docs.
JOBS = {
    "cuda": "tests/providers/test_cuda_manual.py",
    "directml": "tests/providers/test_directml_manual.py",
    "exports": "tests/session/test_state_exports.py",
    "openvino": "tests/providers/test_openvino.py",
    "qnn": "examples/ortkit-qnn/test_qnn.py",
    "ray": "tests/ray_data/test_manual.py",
}


def walks(job=None):
    """The parameters for a test that follows every page, as far as `job` is concerned."""
    for page in PAGES:
        for needs in dict.fromkeys(sample.needs for sample in samples(page) if is_run(sample)):
            if job in (needs & JOBS.keys() or {None}):
                marks = [getattr(pytest.mark, need) for need in sorted(needs - {"torch"})]
                yield pytest.param(
                    walk(page, needs), marks=marks, id="-".join([page, *sorted(needs)])
                )
