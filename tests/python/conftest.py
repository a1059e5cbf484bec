import pytest

import uccl_py


@pytest.fixture
def loop():
    """An endpoint, its listener, and both ends of a flow from it to itself."""
    with uccl_py.Endpoint("udp") as endpoint, endpoint.listen() as listener:
        yield endpoint, listener, endpoint.connect(listener.handle), listener.accept()
