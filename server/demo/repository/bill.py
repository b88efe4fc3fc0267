"""Splits a restaurant bill. Amounts are whole cents."""


def parse_price(text: str) -> int:
    number = text.lstrip("$")
    return int(float(number) * 100)


def tip(cents: int, percent: int) -> int:
    return cents * percent // 100


def split(cents: int, people: int) -> list[int]:
    return [cents // people] * people


def format_price(cents: int) -> str:
    return f"${cents // 100}.{cents % 100}"
