"""Tests that the manifests match the code, and use tokens, secrets and non-root users."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

from uvos_stream.cli.main import uvos
from uvos_stream.live.metrics import LiveMetrics
from uvos_stream.live.recording.recorder import Recorder
from uvos_stream.live.server.settings import ServeSettings

ROOT_DIRECTORY = Path(__file__).parents[2]
INFRA_DIRECTORY = ROOT_DIRECTORY / "infra"
SERVICES = yaml.safe_load((INFRA_DIRECTORY / "compose.yaml").read_text())["services"]
SPECS = {
    path.stem: yaml.safe_load(path.read_text())["spec"]
    for path in INFRA_DIRECTORY.glob("kuberay/*")
}


@pytest.mark.parametrize(
    "command_line",
    [SPECS["segment"]["entrypoint"], SPECS["train"]["entrypoint"], SERVICES["live"]["command"]],
)
def test_manifest_commands_parse_as_uvos_commands(command_line, monkeypatch):
    monkeypatch.chdir(ROOT_DIRECTORY)
    _, name, *arguments = shlex.split(command_line)
    assert all(Path(argument).exists() for argument in arguments if argument.startswith("configs/"))
    assert uvos.commands[name].make_context(name, arguments).params["out"]


def test_ray_service_references_valid_application_and_settings():
    from ray.serve.schema import ServeDeploySchema

    config = ServeDeploySchema.model_validate(yaml.safe_load(SPECS["serve"]["serveConfigV2"]))
    (application,) = config.applications
    module, _, function = application.import_path.partition(":")
    assert callable(getattr(import_module(module), function))
    assert ServeSettings.from_layers(overrides=application.args).access.hosts == (
        "uvos-live-serve-svc",
    )


@pytest.mark.parametrize("name", SPECS)
def test_clusters_require_token_scale_from_zero_and_run_as_non_root(name):
    cluster = SPECS[name].get("rayClusterSpec") or SPECS[name]["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']} " in (INFRA_DIRECTORY / "Dockerfile").read_text()
    workers = cluster["workerGroupSpecs"]
    assert {group["groupName"]: group["minReplicas"] for group in workers} == {"cpu": 0, "gpu": 0}
    for group in [cluster["headGroupSpec"], *workers]:
        assert group["template"]["spec"]["securityContext"]["runAsNonRoot"]


def test_segment_manifest_disables_gpu_workers_and_allows_bad_inputs():
    groups = SPECS["segment"]["rayClusterSpec"]["workerGroupSpecs"]
    assert [group["groupName"] for group in groups if group["maxReplicas"]] == ["cpu"]
    assert "--allow-bad-inputs" in SPECS["segment"]["entrypoint"].split()


def test_gpu_image_includes_gke_driver_paths():
    stage = (
        (INFRA_DIRECTORY / "Dockerfile").read_text().partition(" AS gpu")[2].partition("FROM")[0]
    )
    assert " PATH=/usr/local/nvidia/bin:" in stage
    assert re.search(r"LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", stage)


def read_final_stage_commands():
    """Return the arguments of each RUN instruction that runs as the image's non-root user."""
    stage = (INFRA_DIRECTORY / "Dockerfile").read_text().partition("\nUSER 1000\n")[2]
    return [shlex.split(line) for line in re.findall(r"^RUN (.*)", stage, re.M)]


def test_image_downloads_hint_and_text_prompt_models():
    (command,) = [arguments for arguments in read_final_stage_commands() if arguments[0] == "uvos"]
    download_command = uvos.commands[command[1]].commands[command[2]]
    assert download_command.make_context("download", command[3:]).params == {
        "names": (),
        "include_prompt_models": True,
    }


def test_spool_is_on_persistent_volume(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with Recorder(str(tmp_path / "masks")):
        (lock,) = tmp_path.rglob("*.lock")
    spool = str("/home/uvos" / lock.parents[1].relative_to(tmp_path))
    assert ["mkdir", "-p", spool] in read_final_stage_commands()

    volume, mount_path = SERVICES["live"]["volumes"][0].split(":")
    assert mount_path == spool
    assert volume in yaml.safe_load((INFRA_DIRECTORY / "compose.yaml").read_text())["volumes"]

    cluster = SPECS["serve"]["rayClusterConfig"]
    head = cluster["headGroupSpec"]["template"]["spec"]
    (volume,) = head["volumes"]
    assert "persistentVolumeClaim" in volume
    assert head["containers"][0]["volumeMounts"] == [{"name": volume["name"], "mountPath": spool}]
    for group in cluster["workerGroupSpecs"]:
        assert not group["template"]["spec"]["containers"][0]["volumeMounts"]


def test_compose_builds_each_image_once_and_object_store_fits_shared_memory():
    built_images = [
        service["image"]
        for service in SERVICES.values()
        if "build" in service and "image" in service
    ]
    assert sorted(built_images) == ["uvos-stream:cpu", "uvos-stream:gpu"]
    (shm_size,) = {
        service["shm_size"] for service in SERVICES.values() if service.get("image") in built_images
    }
    large_machine_script = (
        "from ray._private.utils import resolve_object_store_memory as f; print(f(2**40))"
    )
    variables = os.environ | SERVICES["worker"]["environment"]
    store_bytes = subprocess.check_output(
        [sys.executable, "-c", large_machine_script], env=variables
    )
    assert int(store_bytes) < 0.95 * int(shm_size.removesuffix("gb")) * 2**30


@pytest.mark.parametrize("name", SERVICES)
def test_compose_publishes_on_loopback_and_has_no_default_secret(name):
    assert all(port.startswith("127.0.0.1:") for port in SERVICES[name].get("ports", ()))
    for variable, value in SERVICES[name].get("environment", {}).items():
        if re.search("TOKEN|PASSWORD|KEY", variable):
            assert re.fullmatch(r"\$\{\w+:\?.*\}", value)


def test_dashboard_queries_only_emitted_metrics():
    live_metrics = re.findall(
        r"^# TYPE (\w+)", generate_latest(LiveMetrics().registry).decode(), re.M
    )
    job_metrics = re.findall(
        r'(Counter|Gauge)\(\s*"(\w+)"', (ROOT_DIRECTORY / "actors/metrics.py").read_text()
    )
    emitted_names = {
        *live_metrics,
        *(f"ray_{name}{'_total' * (kind == 'Counter')}" for kind, name in job_metrics),
    }
    panels = json.loads((INFRA_DIRECTORY / "monitoring/dashboard.json").read_text())["panels"]
    for panel in panels:
        (name,) = re.findall(r"\w*uvos_\w+", panel["targets"][0]["expr"])
        assert name.removesuffix("_bucket") in emitted_names
