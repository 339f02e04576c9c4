"""Reads a dataset object into a `Pipeline`, and finds the tables and variables that it uses."""
