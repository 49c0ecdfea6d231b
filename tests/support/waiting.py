"""Waits for what another thread or process does."""

import time

import pytest


@pytest.fixture
def wait_for():
    def wait(condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    return wait
