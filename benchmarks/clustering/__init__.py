"""A cluster made of this machine's namespaces, and the job that runs on it."""
