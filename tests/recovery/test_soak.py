from tests.recovery.soak import soak


def test_a_short_soak_loses_and_leaks_nothing(folder):
    outcomes = soak(folder, kills=6, seed=3, report=print)
    assert outcomes["exact"] and outcomes["hung up"] and outcomes["loads"]
