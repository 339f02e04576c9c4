"""What both backends and both kinds of view share. Nothing here needs TensorFlow."""
