"""Lays a pipeline out as the members of a blob, and reads them back: the SavedModel, the tensors and the files."""
