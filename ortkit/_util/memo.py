"""Remembering an answer for each input shape, of which a server may see any number."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_MOST_REMEMBERED = 256


class Memo(dict[_Key, _Value]):
    """A dict that empties itself when it is full. Reading it is as quick as reading any dict."""

    def __setitem__(self, key: _Key, value: _Value) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        super().__setitem__(key, value)
