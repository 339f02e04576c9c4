"""The blob: a zip, its manifest, its SavedModel and its tensors."""
