"""A store in one SQLite file. docs/formats/store.md describes its tables."""
