"""Figures, pages and the terminal table, from Results alone."""
