"""Pipelines as graphs: capture, rewriting, the audit and binding."""
