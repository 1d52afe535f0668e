"""Rates by group, and the gaps between them, with intervals and tests."""
