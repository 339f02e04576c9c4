"""The client store: many datasets and their rounds in one SQLite file."""
