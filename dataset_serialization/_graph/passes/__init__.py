"""The rewrites between capture and the archive, one in each file."""
