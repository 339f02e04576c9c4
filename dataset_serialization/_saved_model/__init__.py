"""A pipeline as the members of a blob: the SavedModel shell, tensors, files, and the blobs of other writers."""
