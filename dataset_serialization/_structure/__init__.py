"""Handles element specs: their containers, their JSON form, and moving elements into other containers."""
