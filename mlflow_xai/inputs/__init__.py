"""The kinds of input, and how a batch of them becomes one tensor. No other package asks which kind it has."""
