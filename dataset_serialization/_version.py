"""The package's version. Each stored format has a number of its own."""

VERSION = "3.0.0"
