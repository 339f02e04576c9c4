"""Running nodes in this process, and the datasets that the reader returns."""
