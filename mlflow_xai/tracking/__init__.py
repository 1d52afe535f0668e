"""All that knows MLflow: datasets, logged models, and writing and reading runs."""
