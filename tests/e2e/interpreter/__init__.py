"""Running code in cells."""
