"""A PyTorch module: how to call it, how to read it, and the forms of it that explainers need."""
