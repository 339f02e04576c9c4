"""From a dataset to a `Pipeline`."""
