"""Each kind of model that can be evaluated, as a function from rows to scores."""
