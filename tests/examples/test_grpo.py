import pytest

pytest.importorskip("transformers")

pytestmark = pytest.mark.slow


def test_the_tiny_model_beats_blind_guessing():
    from examples import grpo

    assert grpo.main(["--steps", "100", "--device", "cpu"]) > 3 / 7 + 0.15
