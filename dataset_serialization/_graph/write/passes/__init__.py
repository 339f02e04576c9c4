"""The writer's other rewrites, one in each file."""
