"""What ranks do together: the one ProcessGroup hook, one store namespace for each attempt, and the vote."""
