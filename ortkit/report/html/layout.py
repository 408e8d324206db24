"""From a page's parts to HTML."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ortkit._util.text import format_bytes, printable
from ortkit.report.blocks import Note, Page, Section
from ortkit.report.formats.document import Document

_FACT_LABELS = {
    "onnxruntime": "ONNX Runtime",
    "numpy": "NumPy",
    "python": "Python",
    "platform": "Platform",
    "cpu": "CPU",
    "usable_cores": "Usable cores",
    "memory_bytes": "Memory",
}


def to_html(page: Page, document: Document) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        finalize=_spelled_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    notes = [
        Note("Incomplete", [document.stop_reason] if document.stop_reason else [], "bad"),
        *page.notes,
        Note("Warnings", document.warnings, "warning"),
    ]
    sections = [*page.sections, Section("Environment", facts=_facts(document.environment))]
    return templates.get_template("page.html").render(
        page=page,
        document=document,
        notes=[note for note in notes if note.paragraphs],
        sections=[section for section in sections if not section.is_empty],
    )


def _spelled_out(value: object) -> object:
    """Escaping leaves control characters, which can reorder text, and lone surrogates."""
    return value if isinstance(value, Markup) else printable(str(value))


def _facts(environment: Mapping[str, object]) -> dict[str, list[str]]:
    return {
        _FACT_LABELS.get(name, name): [
            format_bytes(value)
            if name.endswith("_bytes") and isinstance(value, int)
            else str(value)
        ]
        for name, value in environment.items()
    }
