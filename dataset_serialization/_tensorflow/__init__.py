"""Holds every use of TensorFlow's private names, so that a new version of it can break only this package."""
