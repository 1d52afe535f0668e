"""Data and a model in, Results out."""
