"""Whether an answer is the reference.

Numbers are compared exactly and formulas by algebra. All else is text, because LaTeX would read `1:3` as a quotient, a
date as a difference, and words as a product in which the order does not matter.
"""

import re
import string
import unicodedata
from fractions import Fraction
from itertools import accumulate, pairwise

from .algebra import equal_formulas

_LEAD_IN = re.compile(r"^(?:the )?(?:final |correct )?(?:answer|option|choice)(?: is:?|:) ?", re.IGNORECASE)
_WRAPPED = re.compile(
    r"""\\(?:boxed|fbox|text|textbf|mathrm|mathbf)\{(.*)\}|\\\((.*)\\\)|\\\[(.*)\\\]|\*\*(.*)\*\*|"(.*)\""""
)
# Each pattern is another spelling of what follows it.
_SPELLINGS = {
    r"\\?\$|[€£¥]|\\(?:left|right)(?![a-z])|\\!|(?<=\d)\\,(?=\d{3})": "",
    r"(?:\s|(?<!\\)\\[,; ])+": " ",
    r"\N{MINUS SIGN}|\N{EN DASH}": "-",
    r"\{,\}": ",",
    r"\\%": "%",
    r"\\[dt]frac": r"\\frac",
    r"\\frac ?(?:(\d)|\{(\d+)\}) ?(\d)": r"\\frac{\1\2}{\3}",
    r"π|(?<![\\A-Za-z])pi\b": r"\\pi ",
    r"√(\d+)": r"\\sqrt{\1}",
    r"(?<=\d)_\{(\d+)\}": r"_\1",
    r"(?<=[\d}]),? and (?=[-\d\\])": ", ",
}

_CHOICE = re.compile(r"(?:(?i:option|choice) )?\(?([A-Za-z])(?:\)|[).:] (.*))?")
_OTHER_CHOICE = re.compile(r"\b[B-H]\b|\b[AIJ](?:[).:]|$)|\b(?:or|and) \(?[a-j]\b(?! \w)")

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?P<decimal>{_DECIMAL})(?:(?:[eE]|\ ?(?:\\times|\\cdot|[*x\xd7])\ ?10\^\{{?)(?P<power>[-+]?\d{{1,3}})\}}?)?
        | (?:(?P<whole>\d+)(?:\ |(?=\\)))?
          (?:(?P<over>(?!0\d)\d+)\ ?/\ ?(?P<under>[1-9]\d*) | \\frac\{{(?P<top>-?\d+)\}}\{{(?P<bottom>[1-9]\d*)\}})
    )(?P<percent>\ ?(?:%|percent))?""",
    re.VERBOSE,
)
_NAMED = re.compile(r"^((?:[A-Za-z]|\\[a-z]+)(?:_\w|\([a-z]\))?) ?= ?")  # as in `x = 7`
_EQUALS = re.compile(r"(?<![<>!])=")
_UNIT = re.compile(
    r"""(?<=[\d}])(?:
        \ ?(?P<degrees>°|\^\{?\\circ\}?|degrees?)
        | \ ?\\(?:text|mbox|mathrm)\{\ ?(?P<latex>[a-z][a-z ./]*)\}(?P<latex_power>\^\{?\d\}?)?
        | \ (?P<words>[a-z]{2,}(?:[ /][a-z]+){0,2}|[mgsl](?:/[a-z]+)?)(?P<power>\^\d|[²³])?
        | (?P<joined>[ckm]m|[km]g|ml|mph|ft|lbs?|oz)
    )$""",
    re.VERBOSE,
)
# Words after a number that make it another number, or no answer.
_NOT_A_UNIT = re.compile(
    r"""\b(?:or|and|to|not|more|less|fewer|plus|minus|negative|am|pm|[ap]\.m|bc|ad|pi|xy|yz|xyz|ab|abc|percent|squared
    |cubed|factorial|zero|one|two|three|four|five|six|seven|eight|nine
    |dozen|ten|hundred|thousand|\w+illion|half|halve|third|quarter|\w+th(?<!month))s?\b""",
    re.VERBOSE,
)
_DATE_OR_CODE = re.compile(r"(?:\(\d+\) ?)?\d+(?:(?: ?- ?|[/. ])\d+)+")
_NOT_A_FORMULA = re.compile(
    r"""\d\ ?:\ ?\d                      # a time or ratio
    | (?<![\\A-Za-z])[A-Za-z]\d          # H2O
    | \d(?:_|(?:st|nd|rd|th)\b)          # a number in another base, or an ordinal
    | (?<!\\)\b(?:to|in|of|by|at|on|is|no|am|pm)\b
    | '|\\approx|\\boxed                 # math-verify would drop a part
    """,
    re.VERBOSE,
)
_FUNCTIONS = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|sqrt|(?:arc)?(?:sin|cos|tan)|log|exp|\b(?:and|or|inf)\b")
_LONGEST = 2000  # characters that are still read as more than text


def same_answer(answer: str, reference: str) -> bool:
    if max(len(answer), len(reference)) > _LONGEST:
        return _words(answer) == _words(reference)
    answer, reference = _bare(answer), _bare(reference)
    if _words(answer) == _words(reference):
        return bool(answer)
    right, chosen = _CHOICE.fullmatch(reference), _CHOICE.fullmatch(answer)
    if right and chosen and (not right[2] or (")" in reference[:3] and not chosen[2])):  # `E. coli` is no choice
        return chosen[1].lower() == right[1].lower() and not _OTHER_CHOICE.search(chosen[2] or "")
    if len(items := _items(reference)) > 1:
        given = _items(answer)
        return len(given) == len(items) and all(map(same_answer, given, items))
    (answer, unit), (reference, right_unit) = _without_unit(answer), _without_unit(reference)
    if unit and right_unit and unit != right_unit:
        return False
    name, right_name = _NAMED.match(answer), _NAMED.match(reference)
    if name and right_name and name[1] != right_name[1]:
        return False
    if _EQUALS.search(_NAMED.sub("", answer)) and not _EQUALS.search(reference):  # only its end would be read
        return False
    if number := _NUMBER.fullmatch(_NAMED.sub("", reference)):
        return _same_number(_NUMBER.fullmatch(_NAMED.sub("", answer)), number)
    if _DATE_OR_CODE.fullmatch(reference) or ":" in reference:
        return _without_leading_zeros(answer) == _without_leading_zeros(reference)
    return _is_formula(reference) and _is_formula(answer) and equal_formulas(answer, reference)


def _bare(text: str) -> str:
    """`text` without what only presents it: a lead-in, a box, bold type, a currency sign or a full stop."""
    text = unicodedata.normalize("NFC", text)
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    while True:
        text = _LEAD_IN.sub("", text.strip()).removesuffix(".").strip()
        wrapped = _WRAPPED.fullmatch(text)
        if not wrapped or min(_depths(inner := wrapped[wrapped.lastindex or 0], "{", "}"), default=0) < 0:
            return text
        text = inner.strip()


def _words(text: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d]+|\S", text.casefold())


def _depths(text: str, opening: str, closing: str) -> list[int]:
    """How many brackets are open after each character."""
    return list(accumulate((character in opening) - (character in closing) for character in text))


def _items(text: str) -> list[str]:
    """The parts of a list that is written with commas, and with no brackets around it."""
    if _NUMBER.fullmatch(_NAMED.sub("", _without_unit(text)[0])):  # 1,000
        return [text]
    commas = [index for index, depth in enumerate(_depths(text, "([{", ")]}")) if text[index] == "," and not depth]
    return [text[start + 1 : end] for start, end in pairwise([-1, *commas, len(text)])]


def _without_unit(text: str) -> tuple[str, str]:
    """The quantity and its unit, in a spelling that can be compared."""
    found = _UNIT.search(text)
    if not found or _NOT_A_UNIT.search(name := found["latex"] or found["words"] or found["joined"] or "degree"):
        return text, ""
    power = (found["latex_power"] or found["power"] or "").strip("^{}").translate(str.maketrans("²³", "23"))
    return text[: found.start()], re.sub(r"(?<=\w\w)s\b", "", name.strip(" .")) + power


def _same_number(given: re.Match[str] | None, right: re.Match[str]) -> bool:
    """A number is answered by a number: repeating `3 + 4` or `14/2` from the question does not answer it."""
    if not given:
        return False
    value, expected = _value(given), _value(right)
    if expected.denominator == 1 and right["decimal"] and not given["decimal"] and not right["percent"]:
        return False
    # Datasets store 50% as 50 or as 0.5.
    scale = Fraction(100) ** (bool(right["percent"]) - bool(given["percent"]))
    if expected in (value, value * scale):
        return True
    # Six decimal places stand for a number that has more.
    is_rounded = expected.denominator > 1 and any(re.search(r"\.\d{6}", number[0]) for number in (given, right))
    return is_rounded and abs(value - expected) <= min(Fraction(1, 2 * 10**6), abs(expected) / 10**5)


def _value(number: re.Match[str]) -> Fraction:
    if number["decimal"]:
        size = Fraction(number["decimal"].replace(",", "")) * Fraction(10) ** int(number["power"] or 0)
    else:
        part = Fraction(int(number["over"] or number["top"]), int(number["under"] or number["bottom"]))
        size = int(number["whole"] or 0) + part
    return -size if number["sign"] == "-" else size


def _without_leading_zeros(text: str) -> list[str]:
    """The 9th of a month may be 09, and so may an hour, but minutes and decimals may not."""
    return _words(re.sub(r"(?<![\d:.])0+(?=\d)", "", text))


def _is_formula(text: str) -> bool:
    if _NUMBER.fullmatch(text):
        return True
    if _DATE_OR_CODE.fullmatch(text) or _NOT_A_FORMULA.search(text):
        return False
    depths = [0, *_depths(text, "{", "}")]
    # Three letters in a row are a word, unless they are variables such as xyz.
    runs = re.findall(r"[^\W\d_]{3,}", _FUNCTIONS.sub(" ", text))
    has_words = any(run not in string.ascii_lowercase for run in runs)
    return min(depths) == depths[-1] == 0 and not has_words and bool(re.search(r"[\d\\+*/^=<>-]|^[a-z]$", text))
