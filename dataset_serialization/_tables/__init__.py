"""Implements `dataset_serialization.tables`, and the command's conversions from and to Parquet.

`_arrow` converts the values. This package connects it to datasets, blobs and stores.
"""
