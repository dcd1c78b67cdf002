"""Collectives pair up on real ranks, whatever each evaluates, and disagreement is an error."""

import pickle
from pathlib import Path

import pytest
from rank_faults import sequences

from benchmarks.ranks import launch
from support import assert_close, assert_identical

SENT = {2: [1.0, 1.0], 3: [1.5, 2.0]}
"""For float32 and bfloat16, as docs/distributed.md has it."""


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "kernels"), [(2, 1), (3, 0)], ids=["2, kernels", "3, fallback"])
def test_ranks_that_evaluate_differently_match_one_process(ranks, kernels, tmp_path):
    seeds = range(first := 100 * ranks + 10 * kernels, first + (6 if ranks == 2 else 2))
    script = Path(__file__).with_name("rank_faults.py")
    launch(ranks, tmp_path, script, tmp_path, kernels, seeds.start, seeds.stop)
    reports = [pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(ranks)]
    assert_close(reports[0]["results"], sequences(seeds, None, ranks, tmp_path))
    for report in reports:
        assert_identical(report["results"], reports[0]["results"])
        assert report["sent"] == pytest.approx(SENT[ranks], abs=0.01)
