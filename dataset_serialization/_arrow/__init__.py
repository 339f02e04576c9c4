"""Converts between users' tables and this package's `Table` of rows, always through Apache Arrow.

    in:   sources (with frames and parquet)  ->  Arrow batches  ->  importing  ->  Table
    out:  Table  ->  exporting  ->  Arrow batches  ->  parquet

`layout` says which Arrow column holds which part of an element. Every module here imports pyarrow, so other code
imports them only once a table is used.
"""
