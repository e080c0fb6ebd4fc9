import logging


def set_logging_level(verbosity: int) -> None:
    logging.getLogger("apex").setLevel(verbosity)
