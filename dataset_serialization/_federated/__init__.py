"""Implements the public module `federated`."""
