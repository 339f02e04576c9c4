"""Every use of a name that TensorFlow does not export."""
