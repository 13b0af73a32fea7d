"""One key's value for several files: a glob, or WebDataset's braces as in `{0000..0009,0012}`."""

import re
from glob import escape, glob
from os.path import commonprefix
from pathlib import Path

_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")


def expanded(pattern: str) -> list[str]:
    """A pattern for each alternative in braces."""
    if not (found := _BRACES.search(pattern)):
        return [pattern]
    items: list[str] = []
    for item in found[1].split(","):
        if ends := re.fullmatch(r"(\d{1,9})\.\.(\d{1,9})", item):
            items += (f"{n:0{len(ends[1])}}" for n in range(int(ends[1]), int(ends[2]) + 1))
        else:
            items.append(item)
    rests = expanded(pattern[found.end() :])
    return [pattern[: found.start()] + item + rest for item in items for rest in rests]


def pattern_of(names: list[str], folder: Path | None) -> str:
    """A pattern that matches just these names: a glob if one does in `folder`, or else braces."""
    if len(names) == 1:
        return names[0]
    start = commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    ends = [name[len(start) :][::-1] for name in names]
    end = commonprefix(ends)[::-1].lstrip("0123456789")  # noqa: RUF071
    wide = f"{escape(start)}*{escape(end)}"
    if folder and set(glob(wide, root_dir=folder)) == set(names):
        return wide
    runs: list[list[str]] = []
    for item in (name[len(start) : len(name) - len(end)] for name in names):
        last = runs[-1][-1] if runs else ""
        if last.isdecimal() and item == f"{int(last) + 1:0{len(last)}}":
            runs[-1][1:] = [item]
        else:
            runs.append([item])
    return f"{start}{{{','.join(map('..'.join, runs))}}}{end}"
