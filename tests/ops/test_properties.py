"""Random shapes, options, layouts and values against the float64 formulas."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import guard_outputs
from support.random_calls import CALLS, Draw


@pytest.mark.parametrize("call", CALLS)
def test_random_calls_match_float64(call, backend, device, interpreted):
    @settings(max_examples=10 if interpreted else 100)
    @given(st.randoms(use_true_random=False, note_method_calls=True))
    def check(random):
        with guard_outputs():
            call(Draw(random, device, largest=20 if interpreted else 300))

    check()
