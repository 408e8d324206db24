"""What the usual names of columns say about their contents."""

import re

from ortkit.analysis.ports import mentions, words

_ID = "id|ids|idx|index|uid|uuid|guid|qid|pid|docid|unnamed|row|rownum|sno|no|nr"
_LABEL = "label|labels|target|class|outcome|truth|prediction|y true|y pred"
_JOINED_ID = "(user|customer|client|item|product|order|patient|passenger|record|row|sample)id"
_QUALIFIED_LABEL = "(label|target|class) (value|var|variable|encoded|enc|code|num|name|text)"
_ABOUT_TEXT = "sentiment|category|lang|language|split|source|url|date|time|tokens|tags|meta(data)?"
_TEXT = "text|sentence|prompt|review|content|input|query|question|comment|message|tweet"
_MORE_TEXT = "premise|hypothesis|context|passage|document|doc|answer|response|title|body|pair"

_PAIRS = (
    *((f"{word} 1", f"{word} 2") for word in ("sentence", "question", "text")),
    *((f"{word} a", f"{word} b") for word in ("sentence", "text")),
    ("premise", "hypothesis"),
    ("text", "text pair"),
    *(
        (first, second)
        for first in ("query", "question")
        for second in ("context", "passage", "document", "sentence", "text")
    ),
)


def plain(name: str) -> str:
    """`Sentence_1` and `sentence1` are both "sentence 1"."""
    return " ".join([*words(name), *re.findall(r"\d+", name)])


def is_id_or_label(name: str) -> bool:
    return plain(name) in f"{_ID}|{_LABEL}|unnamed 0|index level 0".split("|") or name == "#"


def may_be_id_or_label(name: str) -> bool:
    """As `customer_id` and `ticket class` may, though either could also be a feature."""
    endings = f"{_ID}|{_JOINED_ID}|{_LABEL}|{_QUALIFIED_LABEL}"
    return is_id_or_label(name) or mentions(name, f"({endings})$")


def is_about_text(name: str) -> bool:
    """Whether it says something of a text, such as its language, and is no text itself."""
    return may_be_id_or_label(name) or mentions(name, f"({_ABOUT_TEXT})$")


def is_main_text(name: str) -> bool:
    return plain(name) in _TEXT.split("|")


def mentions_text(name: str) -> bool:
    return mentions(name, f"{_TEXT}|{_MORE_TEXT}")


def is_usual(name: str) -> bool:
    """Whether a cell is a column's name beyond doubt. "Review text" is, and "good text" is not."""
    known = f"{_ID}|{_LABEL}|{_TEXT}|{_MORE_TEXT}|sentiment".split("|")
    parts = words(name)
    return name.isascii() and bool(parts) and all(word in known for word in parts)


def find_pairs(names: list[str]) -> list[tuple[int, int]]:
    """The indices of names that a model of pairs takes together, in its order."""
    found = [plain(name) for name in names]
    return [(found.index(a), found.index(b)) for a, b in _PAIRS if a in found and b in found]
