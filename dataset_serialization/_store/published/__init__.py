"""A store as a folder of immutable files, as docs/formats/published.md describes. Nothing here needs TensorFlow."""
