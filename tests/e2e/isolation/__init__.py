"""Boundaries and limits."""
