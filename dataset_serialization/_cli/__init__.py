"""The `dataset-serialization` command."""
