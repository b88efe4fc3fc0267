"""E2B's clients, unchanged."""
