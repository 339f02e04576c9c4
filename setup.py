"""Entry point for tools that expect one; the metadata is in pyproject.toml."""

import setuptools

setuptools.setup()
