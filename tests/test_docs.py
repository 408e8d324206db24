"""The manual stays true: its code and the examples run, and its links lead somewhere."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import graphs
import ortkit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in ("getting-started", "migrating", "options", "shapes", "tensors")
    ),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", RUNNABLE)
def test_code_runs(page, tmp_path, monkeypatch):
    graphs.save(graphs.double(), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    code = blocks(page, "python")
    assert code
    exec(compile("\n".join(code), page, "exec"), {})


def test_the_options_page_is_complete_and_its_file_loads(tmp_path):
    rows = re.findall(
        r"^\| `(\w+)` \|", (ROOT / "docs/options.md").read_text("utf-8"), re.MULTILINE
    )
    assert {field.name for field in dataclasses.fields(ortkit.Options)} <= set(rows)
    (tmp_path / "options.toml").write_text(blocks("docs/options.md", "toml")[0])
    assert ortkit.Options.load(tmp_path / "options.toml").dims == {"batch": 1}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        ("four_ways_to_run.py", ["chained: [4. 4. 4. 4.]", "bound: [6. 6. 6. 6.]", "128 bytes"]),
        ("shared_memory.py", ["-1. -2. -3. -4. -5. -6. -7.]"]),
    ],
)
def test_examples_run(example, printed):
    command = [sys.executable, ROOT / "examples" / example]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert all(line in done.stdout for line in printed), done.stdout
    assert "Traceback" not in done.stderr
