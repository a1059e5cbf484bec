import pytest

import uccl_py


@pytest.fixture(params=["udp", "auto"], ids=["udp", "shared-memory"])
def loop(request):
    """An endpoint, its listener, and both ends of a flow from it to itself."""
    with uccl_py.Endpoint(request.param) as endpoint, endpoint.listen() as listener:
        yield endpoint, listener, endpoint.connect(listener.handle), listener.accept()
