"""The job that freezes, for where_ranks_stop.py and reproduce_hang.py."""
