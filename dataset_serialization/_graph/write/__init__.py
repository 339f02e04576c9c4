"""The writer's half of the graph code. Start with `preparation`, which lists the passes."""
