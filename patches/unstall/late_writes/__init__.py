"""Writes to loggers and printers that are made a batch late, without the user's code finding out. Knows torch only."""
