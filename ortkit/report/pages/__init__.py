"""Each command's layout: a `compose(report)` in the module that is named after the command."""

from importlib import import_module

from ortkit.report.blocks import Page
from ortkit.report.formats.document import Document


def lay_out(document: Document, **options: object) -> Page:
    """`options` go to the command's own `compose`."""
    page: Page = import_module(f"{__name__}.{document.kind}").compose(document, **options)
    return page
