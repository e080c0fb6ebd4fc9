"""The pretraining job and its data."""
