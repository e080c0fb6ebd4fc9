"""Which NCCL a job runs on, what is known to be wrong with it, and how to put a fixed one in its place."""
