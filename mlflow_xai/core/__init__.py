"""The types and numerics that every other layer shares."""
