"""The rules of a CUDA graph's capture."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ranks import results


def capture_with_a_query(rank, mode, in_another_thread):
    """In its own process, since torch does not recover from a spoiled capture."""
    value, event = torch.ones(2, device="cuda"), torch.cuda.current_stream().record_event()
    try:
        with ThreadPoolExecutor() as pool, torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            value += 1
            pool.submit(event.query).exception() if in_another_thread else event.query()
    except RuntimeError:
        return "spoiled"
    return "captured"


@pytest.mark.portable
@pytest.mark.parametrize(
    ("mode", "in_another_thread", "outcome"),
    [("global", False, "spoiled"), ("global", True, "spoiled"), ("thread_local", True, "captured")],
)
def test_an_event_query_spoils_a_capture(mode, in_another_thread, outcome):
    assert results(capture_with_a_query, 1, mode, in_another_thread) == [outcome]


def test_a_graph_can_be_captured_but_not_replayed():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
    assert not torch.cuda.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="replaying a CUDA graph is not emulated"):
        graph.replay()
