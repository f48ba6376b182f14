"""How results show in a terminal and in Jupyter."""

from __future__ import annotations

import html


class Displayed:
    """Shows as its text, whose layout needs a fixed pitch. Lines that start in the first column are headings."""

    def _shown(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._shown().rstrip()

    def _repr_html_(self) -> str:
        lines = (html.escape(line) for line in repr(self).splitlines())
        marked = "\n".join(f"<b>{line}</b>" if line[:1].strip() else line for line in lines)
        return f'<pre style="white-space: pre; overflow-x: auto; line-height: 1.3">{marked}</pre>'


class Text(Displayed):
    def __init__(self, text: str) -> None:
        self._text = text

    def _shown(self) -> str:
        return self._text
