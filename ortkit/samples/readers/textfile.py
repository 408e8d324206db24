"""Files of text, read a line at a time in the encoding that they were saved in."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

LONGEST_LINE = 16_000_000

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK = 1 << 20


class TextFile:
    def __init__(self, path: Path) -> None:
        import chardet

        # ASCII reads the same in UTF-8 and Windows-1252, so show chardet a block that has more.
        with path.open("rb") as file:
            blocks = iter(partial(file.read, _BLOCK), b"")
            block = max(blocks, key=lambda each: not each.isascii(), default=b"")
        found = chardet.detect(block, include_encodings=_ENCODINGS, max_bytes=_BLOCK)
        if found["encoding"] is None:
            raise ValueError('it is not text. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")')
        self.path, self._encoding = path, found["encoding"]
        is_told = block.isascii() or self._encoding.lower().startswith("utf")
        self.remark = "" if is_told else f"; read as {self._encoding}"
        """For the report, since a file in another code page would be read as this one too."""

    def read(self) -> str:
        return self.path.read_text(self._encoding)

    def whole_lines(self, longest: int = LONGEST_LINE) -> Iterator[str]:
        """Every line, with its end. One that is too long is refused before it is all read."""
        with self.path.open(encoding=self._encoding) as file:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest and not line.endswith("\n"):
                    raise ValueError(
                        f"line {number} is over the limit of {longest:,} characters. Put each "
                        "sample on a line of its own, or save large ones as .npz files"
                    )
                yield line

    def lines(self, longest: int = LONGEST_LINE) -> Iterator[tuple[str, str]]:
        """The lines that are not blank, stripped, each after its label."""
        for number, line in enumerate(self.whole_lines(longest), 1):
            if text := line.strip():
                yield f"line {number}", text
