from pathlib import Path

import pytest

import unstall
from lightning_api import pl
from ranks import launch
from toys import fit


def fit_twice(rank, skip):
    unstall.apply(skip=skip)
    for _ in range(2):
        fit(devices=2, strategy="ddp", steps=1, enable_progress_bar=False)


@pytest.mark.parametrize(("skip", "count"), [(["run_ahead"], 1), (["announce"], 0)])
def test_rank_zero_says_once_what_is_active(skip, count):
    lines = [[s for s in rank.output.splitlines() if s.startswith("unstall:")] for rank in launch(fit_twice, 2, skip)]
    assert [len(rank) for rank in lines] == [count, 0]
    for line in lines[0]:
        assert line.startswith(
            "unstall: active: a stall is only reported (on_stall=report); limits to report: step 1m+"
        )
        assert f"; reports in {Path.cwd()}/unstall_reports; NCCL " in line
        assert ", not pinned; " in line and line.endswith("; skipped run_ahead (named in skip)")


def test_the_line_gives_the_chosen_limits_and_folder(capsys):
    unstall.apply(on_stall="exit", report_after=90, limits={"checkpoint": "2h"}, report_dir="here")
    fit()
    limits = "step 90s/5m+, startup 30m+/3h+, validation 5m+/30m+, checkpoint 2h/2h, teardown 10m+/1h+"
    assert (
        f"(on_stall=exit); limits to report/exit: {limits}; reports in {Path.cwd()}/here; " in capsys.readouterr().err
    )


def test_a_job_without_the_watchdog_says_so(capsys):
    unstall.apply(skip=["watchdog"])
    fit()
    assert "active: no watchdog; " in capsys.readouterr().err


def test_an_unknown_future_release_runs_as_stock_and_says_so(monkeypatch, capsys):
    stock = fit().logger.writes
    monkeypatch.setattr(pl, "__version__", "9.0.0")
    unstall.apply()
    assert fit().logger.writes == stock
    assert f"{pl.__name__} 9.0.0 is outside" in capsys.readouterr().err
