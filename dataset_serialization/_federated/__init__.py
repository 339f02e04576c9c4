"""What `federated` is made of."""
