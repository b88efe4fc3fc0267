"""Stands in for a language model: it suggests plausible patches, and does not know which of them work.

python3 model.py suggest       names patches for the first function that fails a test
python3 model.py apply NAME    edits bill.py
"""

import difflib
import sys
from pathlib import Path

from test_bill import CASES, GREEN, PLAIN, RED, fault

SOURCE = Path(__file__).with_name("bill.py")
DIGITS = 'int("".join(filter(str.isdigit, text)))'
SHARES = "[cents // people] * people"

# For each function: a patch's name, the text that it replaces, and the replacement.
PATCHES = {
    "parse_price": [
        ("round the cents", "int(float(number) * 100)", "round(float(number) * 100)"),
        (
            "keep only digits",
            'number = text.lstrip("$")\n    return int(float(number) * 100)',
            f"return {DIGITS}",
        ),
        ("drop commas", 'text.lstrip("$")\n', 'text.lstrip("$").replace(",", "")\n'),
        ("commas to points", 'text.lstrip("$")\n', 'text.lstrip("$").replace(",", ".")\n'),
        ("use Decimal", "float(number)", "Decimal(number)"),
        ("scale by 100", DIGITS, f"{DIGITS} * 100"),
        ("pad with zeros", DIGITS, DIGITS.replace("text", 'text.ljust(6, "0")')),
        ("stop at the point", DIGITS, DIGITS.replace("text", 'text.split(".")[0]') + " * 100"),
    ],
    "tip": [
        ("always round up", "cents * percent // 100", "-(-cents * percent // 100)"),
        ("round halves up", "cents * percent // 100", "(cents * percent + 50) // 100"),
        ("use round()", "cents * percent // 100", "round(cents * percent / 100)"),
        ("keep the fraction", "cents * percent // 100", "cents * percent / 100"),
    ],
    "split": [
        (
            "first pays the rest",
            SHARES,
            "[cents // people + cents % people] + [cents // people] * (people - 1)",
        ),
        ("round each share", SHARES, "[round(cents / people)] * people"),
        ("deal out the rest", SHARES, "[cents // people + (i < cents % people) for i in range(people)]"),
        (
            "use divmod",
            SHARES,
            "[share + (i < rest) for i in range(people) share, rest = divmod(cents, people)]",
        ),
    ],
    "format_price": [
        ("group thousands", "{cents // 100}", "{cents // 100:,}"),
        ("zero before cents", "{cents % 100}", "{cents % 100:02}"),
        ("zero after cents", "{cents % 100}", "{cents % 100:0<2}"),
        ("pad the dollars", "{cents // 100}", "{cents // 100:02}"),
    ],
}


def suggest() -> None:
    broken = next((case[0] for case in CASES if fault(*case)), "")
    for name, old, _ in PATCHES.get(broken, []):
        if old in SOURCE.read_text():
            print(name)


def apply(wanted: str) -> None:
    [(old, new)] = [(old, new) for group in PATCHES.values() for name, old, new in group if name == wanted]
    before = SOURCE.read_text()
    after = before.replace(old, new)
    SOURCE.write_text(after)
    for line in difflib.unified_diff(
        before.splitlines(), after.splitlines(), "a/bill.py", "b/bill.py", lineterm=""
    ):
        print({"-": RED, "+": GREEN}.get(line[0], "") + line + PLAIN)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["suggest"]:
            suggest()
        case ["apply", name]:
            apply(name)
        case _:
            sys.exit(__doc__)
