"""Users' data, checked once and read a batch at a time."""
