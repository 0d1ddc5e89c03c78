"""Tests of the Serve application as `serve deploy` runs it."""

import pyarrow.parquet as pq
import pytest
import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from tests.clips import read_sample_frames
from tests.live.helpers import (
    Endpoint,
    assert_only_stalled_client_is_disconnected,
    wait_until,
)
from tests.servers import find_free_port
from uvos_stream.actors.cluster import connect_cluster
from uvos_stream.config import CONFIGS_DIRECTORY, read_yaml
from uvos_stream.errors import UsageError
from uvos_stream.live.client.connection import Client, ConnectionLost


def test_shipped_serve_config_requires_token_serves_manet_and_flushes_on_shutdown(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("UVOS_TOKEN", "key")
    server = Endpoint(find_free_port(), "key")
    config = read_yaml(CONFIGS_DIRECTORY / "serve.yaml")
    config["http_options"]["port"] = server.port
    record_settings = {"out": str(tmp_path), "every_s": 3600}
    config["applications"][0]["args"] |= {"model": "manet", "record": record_settings}
    # The GPU is logical, so the model still runs on the CPU.
    with connect_cluster(minimal=True, num_gpus=1):
        try:
            # Ray's dashboard makes these calls when `serve deploy` sends it the file.
            serve.start(http_options=config["http_options"])
            _get_global_client().deploy_apps(ServeDeploySchema(**config))
            wait_until(lambda: server.is_healthy() or get_deployment_error(), 600)
            assert not get_deployment_error()
            assert not ray.available_resources().get("GPU")
            with pytest.raises(UsageError, match="token"):
                Client(server.url, token="wrong")
            assert_only_stalled_client_is_disconnected(server, b"not an image")
            with Client(server.url) as client:
                assert '"model": "manet"' in client.server_info["metadata"]["uvos.settings"]
                assert all(client.segment(pixels).area for pixels in read_sample_frames(5))
                serve.delete("uvos")
                with pytest.raises(ConnectionLost, match="stopping"):
                    client.receive(60)
        finally:
            serve.shutdown()
    assert pq.read_table(tmp_path)["frame"].to_pylist() == list(range(5))


def get_deployment_error():
    status = serve.status().applications["uvos"]
    return status.status == "DEPLOY_FAILED" and status.message
