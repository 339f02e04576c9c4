"""The `Pipeline`, its nodes and their ops; to and from protobuf."""
