"""From a stored pipeline to a dataset."""
