"""One small reader for each format. Each writes what it sees into a Notebook, and draws no conclusion."""
