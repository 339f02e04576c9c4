"""Reads and writes the zip of a blob: its manifest, arrays and notes. Nothing here imports TensorFlow."""
