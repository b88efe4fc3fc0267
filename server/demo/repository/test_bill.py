"""Run `python3 test_bill.py`. The last line gives the score."""

import sys

# A function of bill.py, its arguments, and what it should return.
CASES: list[tuple[str, tuple[object, ...], object]] = [
    ("parse_price", ("$5",), 500),
    ("parse_price", ("$12.50",), 1250),
    ("parse_price", ("$19.99",), 1999),
    ("parse_price", ("$0.29",), 29),
    ("parse_price", ("$1,299.00",), 129900),
    ("parse_price", ("$2,000.50",), 200050),
    ("tip", (2000, 15), 300),
    ("tip", (1001, 20), 200),
    ("tip", (1999, 20), 400),
    ("tip", (1030, 15), 155),
    ("split", (900, 3), [300, 300, 300]),
    ("split", (1000, 3), [334, 333, 333]),
    ("split", (1100, 3), [367, 367, 366]),
    ("split", (2, 4), [1, 1, 0, 0]),
    ("format_price", (1234,), "$12.34"),
    ("format_price", (99,), "$0.99"),
    ("format_price", (505,), "$5.05"),
    ("format_price", (700,), "$7.00"),
    ("format_price", (1205,), "$12.05"),
    ("format_price", (129999,), "$1,299.99"),
]
RED, GREEN, PLAIN = "\033[31m", "\033[32m", "\033[0m"


def fault(function: str, arguments: tuple[object, ...], expected: object) -> str | None:
    """What is wrong in one case, or None."""
    try:
        result = getattr(__import__("bill"), function)(*arguments)
    except Exception as error:
        return f"raised {type(error).__name__}"
    return None if result == expected else f"gave {result!r}, not {expected!r}"


def main() -> int:
    passes = 0
    for function, arguments, expected in CASES:
        call = f"{function}({', '.join(map(repr, arguments))})"
        problem = fault(function, arguments, expected)
        print(f"{RED}FAIL{PLAIN} {call} {problem}" if problem else f"{GREEN}ok{PLAIN}   {call}")
        passes += not problem
    print(f"{passes} of {len(CASES)} tests pass")
    return 0 if passes == len(CASES) else 1


if __name__ == "__main__":
    sys.exit(main())
