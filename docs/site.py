"""A hook for MkDocs that lays the site out like the repository.

The same relative links then work in the plain Markdown and on the site. Each source file or
folder that a page links to gets a page too, so the site needs no address for the repository.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
TOP_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")


class SourcePage(File):
    """A page that keeps the path of the file that it shows, whatever its suffix."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    manual = [file for file in files if file.src_dir == config.docs_dir]
    paths = [f"docs/{file.src_uri}" for file in manual if not file.inclusion.is_excluded()]
    for file in manual:
        files.remove(file)
    for path in (*TOP_PAGES, *paths):
        files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))
    pages = list(files.documentation_pages())
    for page in pages:  # which grows, since a folder's page links to its files
        for link in re.findall(r"\]\((?!http)([^)#\s]+)", page.content_string):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), link))
            if path not in files.src_uris and (ROOT / path).exists():
                pages.append(source_page(path, config))
                files.append(pages[-1])
    return files


def source_page(path: str, config: MkDocsConfig) -> File:
    source = ROOT / path
    if source.is_dir():
        names = sorted(each.name for each in source.iterdir() if each.is_file())
        body = "\n".join(f"- [`{name}`]({source.name}/{name})" for name in names)
    else:
        body = f"````{source.suffix.lstrip('.')}\n{source.read_text('utf-8')}\n````"
    content = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n{body}\n"
    page = SourcePage.generated(config, path, content=content, inclusion=InclusionLevel.NOT_IN_NAV)
    page.dest_uri = f"source/{path}.html"
    return page
