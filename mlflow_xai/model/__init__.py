"""A user's module as a function from the engine's tensor to scores, in each form that the work needs."""
