"""From a dataset to a `Pipeline` that means the same in any process."""
