"""Element specs: their containers, their JSON form and their coercion."""
