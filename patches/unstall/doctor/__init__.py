"""Findings about an install, its variables and a job's config, for `unstall doctor` and for a job as it starts."""
