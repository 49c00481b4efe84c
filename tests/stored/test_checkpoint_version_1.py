"""The committed checkpoint of version 1 opens, and goes on as its run did."""

from tests.stored.v0_2.version_1 import PATH
from trajkit import load_checkpoint
from trajkit.performance import log_to
from trajkit.testing import assert_batches_equal


def test_it_goes_on(tmp_path):
    saved = load_checkpoint(PATH)
    assert len(saved["collectors"]) == 4
    for name, collector in saved["collectors"].items():
        with collector:
            # The last bits of a float depend on the processor.
            assert_batches_equal(
                collector.collect(), saved["following"][name], atol=1e-5, provenance=True
            )
    batch = saved["following"]["LocalSampler"]
    saved["buffer"].add(batch)
    assert len(saved["buffer"]) == 24 and len(saved["buffer"].sample(3).weights) == 3
    ended = saved["tracker"].update(batch)
    assert len(ended.returns) == (batch.terminals | batch.timeouts).sum() > 0
    with log_to(tmp_path, console=False, resume=saved["log"]) as write_row:
        assert write_row is saved["log"]
