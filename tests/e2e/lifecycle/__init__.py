"""Pauses, stops and crashes, and what is stored."""
