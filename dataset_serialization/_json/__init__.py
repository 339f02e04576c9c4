"""Reads and writes the JSON documents of `tensor_json`. docs/formats/json.md describes the format."""
