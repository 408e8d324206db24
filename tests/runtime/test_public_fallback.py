import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphs
import routes
from ortkit import runtime


@pytest.mark.parametrize("route", routes.ALL)
def test_every_route_works_without_the_private_session(engine, monkeypatch, route):
    monkeypatch.setattr(runtime.session, "_PRIVATE_CORE", "_moved_away")
    x = np.float32([0, 3, 0, 4])
    for proto, expected in ((graphs.double(["n"]), 2 * x), (graphs.nonzero(), [[1, 3]])):
        session = engine.session(proto, provider="cpu")
        assert isinstance(session._model.native._calls, runtime.load().InferenceSession)
        assert_array_equal(route(session, {"x": x})["y"], expected)
