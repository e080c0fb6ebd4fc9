"""Ways to use a GPU without waiting for it. Knows torch only."""
