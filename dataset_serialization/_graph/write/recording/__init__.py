"""What cannot travel, and running it."""
