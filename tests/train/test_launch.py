import subprocess
import sys
import time

import psutil

from uvos_stream.actors.cluster import connect_cluster
from uvos_stream.models.file import find_model
from uvos_stream.train.job import plan_job
from uvos_stream.train.launch import launch_training


def test_training_resumes_killed_worker_binds_loopback_and_ignores_cwd_modules(
    recipe_overrides, tmp_path
):
    set_options = [
        f"--set={key}={value}" for key, value in (recipe_overrides | {"steps": 60}).items()
    ]
    output_directory = tmp_path / "run"
    # These shadow modules that the driver, the workers and the resource tracker import.
    for module_name in ("click", "onnxruntime", "pickle"):
        (tmp_path / f"{module_name}.py").write_text("open('imported', 'w'); raise ImportError")
    command = [
        "train",
        "configs/train/finetune.yaml",
        "--out",
        output_directory,
        "--workers",
        "2",
        *set_options,
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "uvos_stream", *command],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while not (output_directory / "checkpoint.safetensors").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        descendants = psutil.Process(process.pid).children(recursive=True)
        workers = [child for child in descendants if "RayTrainWorker" in " ".join(child.cmdline())]
        for worker in workers:
            worker.suspend()
        pids = {child.pid for child in descendants}
        listeners = [
            connection
            for connection in psutil.net_connections("tcp")
            if connection.pid in pids and connection.status == "LISTEN"
        ]
        assert not (output_directory / "model.safetensors").exists()
        workers[0].resume()
        workers[1].kill()
        stderr = process.communicate(timeout=600)[1]
    assert process.returncode == 0, stderr
    assert not (tmp_path / "imported").exists()
    listen_addresses = {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners}
    assert listen_addresses <= {"127.0.0.1", "::1"}
    assert stderr.count("step 2 of 60") <= 1
    assert "step 60 of 60" in stderr
    assert find_model(str(output_directory / "model.safetensors")).architecture.name == "rgbl"


def test_workers_receive_driver_credentials_but_not_aws_profile(
    recipe_factory, tmp_path, request, monkeypatch
):
    # Start the cluster first, so that its workers do not inherit the variables that are set below.
    with connect_cluster(minimal=True):
        bucket = request.getfixturevalue("bucket")
        (tmp_path / "config").write_text("[profile drivers]\n")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("AWS_CONFIG_FILE", "config")  # Only the driver can resolve this path.
        monkeypatch.setenv("AWS_PROFILE", "drivers")
        launch_training(
            plan_job(recipe_factory(start=None, steps=2, **{"model.width": 32}), f"{bucket}/run")
        )
        assert find_model(f"{bucket}/run/model.safetensors").architecture.width == 32
