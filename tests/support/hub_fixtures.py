"""Fixtures for an in-process hub."""

import pytest

from ccxray_core.hub import Hub


@pytest.fixture
def hub(provider):
    with Hub(port=0, environment={"OPENAI_BASE_URL": provider.base_url}) as running_hub:
        yield running_hub


@pytest.fixture
def armed_intercepts(hub):
    hub.intercepts.arm("s1")
    return hub.intercepts
