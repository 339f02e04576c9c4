"""Files, URLs, temporary folders and memory maps. Importing this does not import TensorFlow."""
