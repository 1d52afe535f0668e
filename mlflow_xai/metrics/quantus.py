PREFIX = "quantus."
