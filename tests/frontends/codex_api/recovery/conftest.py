import pytest

from ccxray_core.clock import SYSTEM_CLOCK
from fake_usage_api import serve_usage_api


@pytest.fixture
def clock():
    """The system clock, which the commands use."""
    return SYSTEM_CLOCK


@pytest.fixture
def provider(clock):
    with serve_usage_api(clock) as usage_api:
        yield usage_api
