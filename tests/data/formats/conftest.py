import logging

import pytest


@pytest.fixture(autouse=True)
def notes_are_logged(caplog):
    caplog.set_level(logging.INFO, "swinmesh.data")
