"""Replaces the stages that cannot travel with the elements that they give.

`obstacles` finds those stages, `places` chooses where to cut the pipeline, and `recorder` runs each part. `planning`
puts these steps together.
"""
