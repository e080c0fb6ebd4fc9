"""Finding the host syncs in a running job."""
