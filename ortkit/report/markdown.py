"""Markdown for a pull request, in which no string can become a link, a mention or markup.

GitHub finds mentions and addresses even in escaped text, but not in code. So code it is.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from ortkit._util.text import printable

# Words, numbers and flags, with the punctuation that prose puts around them.
_HARMLESS = re.compile(
    r"""[('"]*-*(?!www\.|gh-)[^\W_]+(([-_,'=/]|\.(?=\d)|e\+)[^\W_]+)*%?[)'".,:;?]*|-""",
    re.IGNORECASE,
)


def code(text: str) -> str:
    text = printable(text) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    gap = " " if text.strip() and {text[0], text[-1]} & {"`", " "} else ""
    return f"{fence}{gap}{text}{gap}{fence}"


def prose(text: str) -> str:
    """Any word that Markdown could take for more than a word is set as code."""
    words = printable(text).split()
    return " ".join(word if _HARMLESS.fullmatch(word) else code(word) for word in words)


def table(labels: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns of words, then columns of numbers. The cells are Markdown already."""
    rule = [":--"] * len(labels) + ["--:"] * len(numbers)
    lines = (
        [cell.replace("|", r"\|") for cell in row] for row in ([*labels, *numbers], rule, *rows)
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def bullets(sentences: Mapping[str, Iterable[str]]) -> str:
    """One for each sentence, under its label."""
    return "\n".join(
        f"- **{label}:** {prose(text)}" for label, texts in sentences.items() for text in texts
    )
