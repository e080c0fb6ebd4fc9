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
    assert all("active: log_upload, " in line and "; not run_ahead (named in skip)" in line for line in lines[0])


def test_an_unknown_future_release_runs_as_stock_and_says_so(monkeypatch, capsys):
    stock = fit().logger.writes
    monkeypatch.setattr(pl, "__version__", "9.0.0")
    unstall.apply()
    assert fit().logger.writes == stock
    assert f"{pl.__name__} 9.0.0 is outside" in capsys.readouterr().err
