"""Any command's report as one HTML page that holds all it needs."""

from importlib import import_module
from importlib.util import find_spec

from ortkit.errors import OrtkitError
from ortkit.report.formats.document import Document

_LIBRARIES = ("jinja2", "matplotlib")


def require_libraries() -> None:
    """Finds them without importing them, which would add to the memory that a run reports."""
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise OrtkitError(
            f"--html needs {' and '.join(missing)}. Run: pip install {' '.join(missing)} "
            '(it is what the extra "ortkit[report]" installs)'
        )


def render(document: Document) -> str:
    require_libraries()
    from ortkit.report.html.layout import to_html

    # Each command has a module of its name in `pages`.
    page = import_module(f"ortkit.report.pages.{document.kind}").compose(document)
    return to_html(page, document)
