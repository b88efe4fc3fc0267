"""The history, and its views."""
