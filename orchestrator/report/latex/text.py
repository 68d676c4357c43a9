"""Escapes text for LaTeX, and estimates its typeset size in points."""

import re
import string
import unicodedata
from functools import lru_cache

from orchestrator.report.table import BLANK, TICK

_MATH_SYMBOLS = {
    "†": r"^\dagger",
    "‡": r"^\ddagger",
    "λ": r"\lambda",
    "τ": r"\tau",
    "Δ": r"\Delta",
    "±": r"\pm",
    "×": r"\times",
    "→": r"\rightarrow",
    "−": "-",
    TICK: r"\surd",
}
_SYMBOLS = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # Braces prevent ligatures and arguments.
    **{character: f"${command}$" for character, command in _MATH_SYMBOLS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    BLANK: r"\textendash{}",
}
_WIDTHS_IN_EM = {
    character: width
    for characters, width in (
        (string.ascii_uppercase + string.punctuation + "".join(_MATH_SYMBOLS), 0.84),
        (string.ascii_lowercase + '"_$λτ†‡', 0.61),
        (string.digits + "acegoz/\\*?{}~^" + BLANK, 0.54),
        ("()-rstI", 0.42),
        (" fj!'`[]", 0.36),
        (".,:;il|", 0.3),
        ("w", 0.8),
        ("m%@H", 0.93),
        ("MW→", 1.1),
    )
    for character in characters
}
"""Upper bounds for Times and for Computer Modern at 8 points and above."""
_LINE_BREAK = r"\allowbreak{}"


def _is_accented_letter(character: str) -> bool:
    return "À" <= character <= "ÿ" and unicodedata.normalize("NFD", character)[0].isascii()


def _format_code_point(character: str) -> str:
    return f"[U+{ord(character):04X}]"


def _escape_character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if " " <= character <= "~" or _is_accented_letter(character):
        return character
    # pdfLaTeX fails on a character that has no glyph, so it prints the code point instead.
    code_point = escape_latex(_format_code_point(character))
    if not character.isprintable():
        return code_point
    return rf"\ifdefined\Umathcode{{}}{character}\else{{}}{code_point}\fi{{}}"


def escape_latex(text: str) -> str:
    """Returns LaTeX source, on one line, that prints `text`."""
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_character, " ".join(text.split()))))


@lru_cache(maxsize=4096)
def _measure_character(character: str) -> float:
    if character in _WIDTHS_IN_EM:
        return _WIDTHS_IN_EM[character]
    if _is_accented_letter(character):
        return max(0.54, _WIDTHS_IN_EM[unicodedata.normalize("NFD", character)[0]])
    return sum(map(_measure_character, _format_code_point(character)))


def measure_text(text: str, font_size: float) -> float:
    """Returns an upper bound of the width of `text` on one line."""
    return font_size * sum(map(_measure_character, " ".join(text.split())))


def _split_word(word: str, font_size: float, max_width: float) -> list[str]:
    """Splits a `word` that exceeds `max_width` after its punctuation, or else between its characters."""
    if measure_text(word, font_size) <= max_width:
        return [word]
    return [
        segment
        for part in re.split(r"(?<=[-/._=,:])(?=\D)", word)
        for segment in ([part] if measure_text(part, font_size) <= max_width else part)
    ]


def escape_paragraph(text: str, font_size: float, max_word_width: float) -> str:
    """Escapes `text`, and permits line breaks inside each word that exceeds `max_word_width`."""
    return " ".join(
        _LINE_BREAK.join(map(escape_latex, _split_word(word, font_size, max_word_width)))
        for word in text.split()
    )


def wrap_text(text: str, font_size: float, width: float) -> list[str]:
    """Returns `text` as lines of at most `width`. LaTeX needs at most as many lines."""
    lines, line_width = [""], 0.0
    for word in text.split():
        for index, segment in enumerate(_split_word(word, font_size, width)):
            separator = " " * (index == 0 and bool(lines[-1]))
            segment_width = measure_text(segment, font_size)
            line_width += len(separator) * _WIDTHS_IN_EM[" "] * font_size + segment_width
            if line_width > width and lines[-1]:
                lines.append(segment)
                line_width = segment_width
            else:
                lines[-1] += separator + segment
    return lines
