"""Takes a picture of the real viewer: runs it in tmux, presses keys, and paints what tmux shows.

With no arguments it remakes docs/viewer.png. It needs tmux, Pillow and the DejaVu fonts.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).resolve().parent.parent
CELL_WIDTH, CELL_HEIGHT, FONT_SIZE, MARGIN = 9, 18, 15, 12
Colour = tuple[int, int, int]
DARK: tuple[Colour, Colour] = ((220, 223, 228), (22, 24, 29))
LIGHT: tuple[Colour, Colour] = ((30, 32, 36), (255, 255, 255))
SIXTEEN = bytes.fromhex(
    "000000 cd3131 0dbc79 c4a000 2472c8 bc3fbc 11a8cd e5e5e5 767676 f14c4c 23d18b f5f543 3b8eea d670d6 29b8db ffffff"
)


@dataclass(frozen=True)
class Pen:
    foreground: Colour | None = None
    background: Colour | None = None
    attributes: frozenset[int] = frozenset()


def indexed(number: int) -> Colour:
    if number < 16:
        red, green, blue = SIXTEEN[3 * number : 3 * number + 3]
    elif number < 232:
        levels = (0, 95, 135, 175, 215, 255)
        red, green, blue = (levels[(number - 16) // step % 6] for step in (36, 6, 1))
    else:
        red = green = blue = 8 + 10 * (number - 232)
    return red, green, blue


def restyle(pen: Pen, parameters: str) -> Pen:
    """Applies one SGR escape sequence."""
    codes = iter(int(code or 0) for code in parameters.split(";"))
    for code in codes:
        if code == 0:
            pen = Pen()
        elif code < 10:
            pen = replace(pen, attributes=pen.attributes | {code})
        elif code < 30:
            pen = replace(pen, attributes=pen.attributes - ({1, 2} if code == 22 else {code - 20}))
        else:
            colour: Colour | None = None
            if code % 10 == 8:
                next(codes)
                colour = indexed(next(codes))
            elif code % 10 < 8:
                colour = indexed(code % 10 + (8 if code >= 90 else 0))
            if code // 10 in (3, 9):
                pen = replace(pen, foreground=colour)
            else:
                pen = replace(pen, background=colour)
    return pen


def cells(screen: str) -> Iterator[tuple[int, int, str, Pen]]:
    pen = Pen()
    for row, line in enumerate(screen.splitlines()):
        column = 0
        for parameters, character in re.findall(r"\x1b\[([0-9;]*)m|(.)", line):
            if character:
                yield column, row, character, pen
                column += 1
            else:
                pen = restyle(pen, parameters)


def blend(first: Colour, second: Colour, share: float) -> Colour:
    red, green, blue = (round(a * share + b * (1 - share)) for a, b in zip(first, second))
    return red, green, blue


def paint(screen: str, columns: int, rows: int, scheme: tuple[Colour, Colour]) -> Image.Image:
    size = (columns * CELL_WIDTH + 2 * MARGIN, rows * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, scheme[1])
    draw = ImageDraw.Draw(image)
    regular, bold = (ImageFont.truetype(f"DejaVuSansMono{style}.ttf", FONT_SIZE) for style in ("", "-Bold"))
    for column, row, character, pen in cells(screen):
        ink, paper = pen.foreground or scheme[0], pen.background or scheme[1]
        if 2 in pen.attributes:
            ink = blend(ink, paper, 0.6)
        if 7 in pen.attributes:
            ink, paper = paper, ink
        left, top = MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT
        right, bottom = left + CELL_WIDTH - 1, top + CELL_HEIGHT - 1
        draw.rectangle((left, top, right, bottom), paper)
        # Terminals draw block elements themselves, so that they meet without seams.
        if "▁" <= character <= "█":
            height = round(CELL_HEIGHT * (ord(character) - ord("▀")) / 8)
            draw.rectangle((left, bottom + 1 - height, right, bottom), ink)
        elif character in "░▒":
            draw.rectangle((left, top, right, bottom), blend(ink, paper, 0.25 if character == "░" else 0.5))
        else:
            draw.text((left, top), character, ink, bold if 1 in pen.attributes else regular)
        if 4 in pen.attributes:
            draw.line((left, bottom - 1, right, bottom - 1), ink)
    return image


def capture(command: list[str], columns: int, rows: int, keys: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:

        def tmux(*arguments: str) -> str:
            server = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket"]
            return subprocess.check_output([*server, *arguments], encoding="utf-8")

        def settled() -> str:
            last = ""
            for _ in range(200):
                time.sleep(0.3)
                screen = tmux("capture-pane", "-p", "-e", "-N")
                if screen == last and "help" in screen and "working" not in screen:
                    return screen
                last = screen
            raise SystemExit(f"the viewer did not come to rest:\n{last}")

        tmux("new-session", "-d", "-x", str(columns), "-y", str(rows), shlex.join(command))
        try:
            settled()
            for key in keys:
                tmux("send-keys", key)
            return settled()
        finally:
            tmux("kill-server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", help="by default, a new run of the demo")
    parser.add_argument("--program", default=ROOT / "target/release/gpumemtrace")
    parser.add_argument("--output", default=ROOT / "docs/viewer.png")
    parser.add_argument("--size", default="132x44", help="columns x rows")
    parser.add_argument("--keys", default="x", help="keys to press first, as tmux names them")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--light", action="store_true", help="a light terminal")
    options = parser.parse_args()
    columns, rows = map(int, options.size.split("x"))
    environment = ["env", "TERM=tmux-256color", "COLORTERM=", "NO_COLOR=", "LC_ALL=C.UTF-8", *options.env]
    program = str(Path(options.program).resolve())
    with tempfile.TemporaryDirectory() as folder:
        if not options.trace:
            subprocess.run([program, "demo", "--output", folder], check=True, stdout=subprocess.DEVNULL)
        command = [*environment, program, "view", options.trace or folder]
        screen = capture(command, columns, rows, options.keys.split())
    paint(screen, columns, rows, LIGHT if options.light else DARK).save(options.output, optimize=True)


if __name__ == "__main__":
    main()
