"""Renders any command's report as one self-contained HTML page."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from ortkit._util.text import format_bytes, printable
from ortkit.errors import OrtkitError
from ortkit.report.blocks import Chart, LabelledText, Note, Page, Section, Table, Tone, View
from ortkit.report.charts import to_svg
from ortkit.report.formats.document import Document
from ortkit.report.pages import lay_out

_LIBRARIES = ("jinja2", "matplotlib")
_ENVIRONMENT_LABELS = {
    "onnxruntime": "ONNX Runtime",
    "numpy": "NumPy",
    "python": "Python",
    "platform": "Platform",
    "cpu": "CPU",
    "usable_cores": "Usable cores",
    "memory_bytes": "Memory",
}


def require_libraries() -> None:
    """Finds them without importing them, which would add to the memory that a run reports."""
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise OrtkitError(
            f"--html needs {' and '.join(missing)}. Run: pip install {' '.join(missing)} "
            '(it is what the extra "ortkit[report]" installs)'
        )


def render(document: Document) -> str:
    """The headline and notes, then charts, tables and facts, the environment and the command."""
    require_libraries()
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        # Escaping leaves lone surrogates, and control characters, which can reorder text.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = lay_out(document)
    sections = list(map(_contents, [*page.sections, _environment(document.environment)]))
    sections.sort(key=lambda each: (not each["charts"], each["plain"], not each["tables"]))
    return templates.get_template("page.html").render(
        page=page, document=document, notes=_notes(page), sections=sections, to_svg=to_svg
    )


def _contents(section: Section) -> dict[str, Any]:
    blocks = list(section.select(View.HTML))
    return {
        "title": section.title,
        "lead": section.lead,
        "plain": section.tone == "plain",
        "charts": [block for block in section.blocks if isinstance(block, Chart)],
        "tables": [block for block in blocks if isinstance(block, Table)],
        "facts": [block for block in blocks if not isinstance(block, Table | Note)],
    }


def _notes(page: Page) -> list[Note]:
    """Notes with the same label and tone are joined, and failures come first."""
    joined: dict[tuple[str, Tone], list[str]] = {}
    for section in page.sections:
        for note in section.select(View.HTML):
            if isinstance(note, Note):
                tone = section.tone if note.tone == "plain" else note.tone
                joined.setdefault((note.label, tone), []).extend(note.paragraphs)
    notes = (Note(label, paragraphs, tone) for (label, tone), paragraphs in joined.items())
    return sorted(notes, key=lambda note: note.tone != "bad")


def _environment(environment: Mapping[str, object]) -> Section:
    facts = []
    for name, value in environment.items():
        text = format_bytes(value) if name.endswith("_bytes") and isinstance(value, int) else value
        facts.append(LabelledText(_ENVIRONMENT_LABELS.get(name, name), str(text)))
    return Section("Environment", facts)
