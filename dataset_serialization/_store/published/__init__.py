"""A store as a folder of immutable files, as docs/published-format.md describes. Nothing here needs TensorFlow."""
