"""Checks on what probe.py recorded."""

from pathlib import Path


def assert_same_numbers(stock, patched):
    for stock_rank, patched_rank in zip(stock, patched, strict=True):
        assert stock_rank.series("reduced_train_loss")
        assert patched_rank.logged_without_timings() == stock_rank.logged_without_timings()
        assert patched_rank.weights == stock_rank.weights


def waiting_files(record):
    return _files(record.syncs)


def validation_waiting_files(record):
    assert record.validation_syncs
    return _files(record.validation_syncs)


def _files(batches):
    return {Path(site.partition(":")[0]).name for batch in batches for site in batch}
