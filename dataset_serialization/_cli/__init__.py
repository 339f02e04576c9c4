"""Implements the `dataset-serialization` command."""
