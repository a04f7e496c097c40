"""What a healthy server looks like from outside."""

from contextlib import closing

import psutil
from folders import SMOL


def test_models_lists_every_name(server):
    models = server.client.models.list().data
    assert [(model.id, model.root, model.max_model_len) for model in models] == [
        ("smol", SMOL, 512),
        ("alias", SMOL, 512),
    ]
    assert server.client.models.retrieve("alias").id == "alias"


def test_no_cors_headers_are_sent(server):
    headers = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
    for method, path in (("GET", "/health"), ("OPTIONS", "/v1/completions")):
        with closing(server.open(path, method=method, headers=headers)) as connection:
            assert connection.getresponse().getheader("access-control-allow-origin") is None


def test_only_the_api_port_listens(server):
    processes = [psutil.Process(server.process.pid), *server.workers()]
    sockets = [each for process in processes for each in process.net_connections()]
    assert [tuple(each.laddr) for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", server.port)]
