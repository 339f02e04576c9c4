"""Reads and writes the JSON documents of `tensor_json`. docs/values.md describes the format."""
