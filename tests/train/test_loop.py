import json
import subprocess
import sys

import cv2
import pytest
import torch
from safetensors.torch import load_file

from uvos_stream.errors import UsageError
from uvos_stream.models.file import find_model
from uvos_stream.storage import files
from uvos_stream.train import loop
from uvos_stream.train.job import plan_job
from uvos_stream.train.loop import DivergedError, compute_gradients, prepare_training, run_training

CPU = torch.device("cpu")


def create_interrupt_callback(interrupt_step):
    def handle_report(step, metrics):
        if step == interrupt_step:
            raise KeyboardInterrupt

    return handle_report


def test_training_reduces_loss_and_writes_model_and_tensorboard_events(recipe_factory, tmp_path):
    overrides = {"start": None, "model.width": 32, "steps": 30, "checkpoint_every": 15}
    reports = []
    job = plan_job(recipe_factory(**overrides, **{"data.held_stills": 0.6}), str(tmp_path / "run"))
    run_training(job, CPU, lambda _, metrics: reports.append(metrics))
    assert reports[-1]["loss"] < 0.8 * reports[0]["loss"]
    assert 0 <= reports[-1]["held_stills_iou"] <= 1
    assert find_model(str(tmp_path / "run/model.safetensors")).architecture.width == 32
    assert b"held_stills_iou" in next((tmp_path / "run/tensorboard").iterdir()).read_bytes()


@pytest.mark.parametrize("optimiser_name", ["adamw", "muon"])
def test_run_resumed_from_bucket_matches_uninterrupted_run(
    optimiser_name, recipe_factory, tmp_path, bucket
):
    recipe = recipe_factory(**{"optimiser.name": optimiser_name})
    run_training(plan_job(recipe, str(tmp_path / "run")), CPU)
    with pytest.raises(KeyboardInterrupt):
        run_training(plan_job(recipe, f"{bucket}/run"), CPU, create_interrupt_callback(2))
    reported_steps = []
    run_training(
        plan_job(recipe, f"{bucket}/run"), CPU, lambda step, _: reported_steps.append(step)
    )
    assert reported_steps == [3, 4]
    resumed_model = find_model(f"{bucket}/run/model.safetensors")
    (tmp_path / "resumed").write_bytes(resumed_model.content)
    torch.testing.assert_close(
        load_file(tmp_path / "resumed"),
        load_file(tmp_path / "run/model.safetensors"),
        rtol=0,
        atol=5e-5,
    )
    assert resumed_model.digest != find_model("rgbl").digest


def test_resume_rejects_changed_recipe_or_masks(recipe_factory, data_root, tmp_path):
    output_directory = str(tmp_path / "run")
    run_training(plan_job(recipe_factory(steps=2), output_directory), CPU)
    with pytest.raises(UsageError, match="different values for steps"):
        plan_job(recipe_factory(steps=3), output_directory)
    cv2.imwrite(str(data_root / "ball/00000.png"), cv2.imread(str(data_root / "ball/00005.png")))
    with pytest.raises(UsageError, match="different values for labelled data"):
        plan_job(recipe_factory(steps=2), output_directory)


def test_non_finite_loss_preserves_last_checkpoint(recipe_factory, tmp_path):
    overrides = {"optimiser.name": "sgd", "optimiser.rate": 1e6, "optimiser.clip": None}
    job = plan_job(recipe_factory(checkpoint_every=1, steps=20, **overrides), str(tmp_path / "run"))
    with pytest.raises(DivergedError, match="checkpoint of step"):
        run_training(job, CPU)
    assert all(
        tensor.isfinite().all()
        for tensor in load_file(tmp_path / "run/checkpoint.safetensors").values()
    )
    assert not files.get_file_info(str(tmp_path / "run/model.safetensors"))


GRADIENT_WORKER_SCRIPT = """
import json, sys, torch
from safetensors.torch import save_file
from uvos_stream.train.job import plan_job, read_recipe
from uvos_stream.train.loop import compute_gradients, prepare_training, wrap_distributed

rank = int(sys.argv[1])
directory = sys.argv[2]
overrides = json.loads(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
job = plan_job(read_recipe("finetune", overrides), f"{directory}/run")
module, loader = prepare_training(job, torch.device("cpu"))
compute_gradients(wrap_distributed(module), loader[0], job.recipe, 0)
gradients = {
    name: parameter.grad.contiguous()
    for name, parameter in module.named_parameters()
    if parameter.grad is not None
}
save_file(gradients, f"{directory}/{rank}")
torch.distributed.destroy_process_group()
"""


def test_distributed_gradients_match_single_process(
    recipe_factory, recipe_overrides, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    job = plan_job(recipe_factory(), str(tmp_path / "run"))
    module, loader = prepare_training(job, CPU)
    compute_gradients(module, loader[0], job.recipe, 0)
    expected = {
        name: parameter.grad
        for name, parameter in module.named_parameters()
        if parameter.grad is not None
    }
    command = [sys.executable, "-c", GRADIENT_WORKER_SCRIPT]
    workers = [
        subprocess.Popen([*command, rank, tmp_path, json.dumps(recipe_overrides)]) for rank in "01"
    ]
    assert [worker.wait(300) for worker in workers] == [0, 0]
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    for rank in "01":
        torch.testing.assert_close(load_file(tmp_path / rank), expected, rtol=1e-3, atol=1e-5)


RESNET_OVERRIDES = {
    "model.encoder": "resnet18",
    "model.side": 65,
    "model.motion": False,
    "model.detail": False,
}


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"model.name": "manet"},
        {"model.rgbl": {"centre": "none", "boundary": "none", "local_layers": 0}},
        {"model.rgbl": {"centre": "coarse", "boundary": "estimate", "rounds": 1}},
        {"model.rgbl": {"local_layers": 2, "rounds": 5}, "data.paste": True, "true_regions": 1},
        {"model.name": "manet", "model.manet.depths": "deep"},
        {"model.name": "manet", "model.manet": {"depths": "shallow", "reference": "random"}},
        {"model.things": True},
        {"model.things": True, "model.name": "manet"},
        {**RESNET_OVERRIDES, "data.sampling": "segments"},
        {**RESNET_OVERRIDES, "model.name": "manet", "data.sampling": "pairs"},
        {"task": "carry"},
    ],
    ids=str,
)
def test_all_used_parameters_receive_gradients(overrides, recipe_factory, tmp_path):
    job = plan_job(
        recipe_factory(start=None, **{"model.width": 32}, **overrides), str(tmp_path / "run")
    )
    module, loader = prepare_training(job, CPU)
    optimiser = loop.Optimiser(module.network, job.recipe.optimiser)
    compute_gradients(module, loader[0], job.recipe, 0)
    # Zero-initialised layers block the gradient until their first update.
    optimiser.apply_gradients(0, 2)
    compute_gradients(module, loader[1], job.recipe, 1)
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    unused_names = {name for name, grad in gradients.items() if grad is None or not grad.any()}
    # Two layers can be stored but unused: `shallow` in the `deep` ablation, and the per-frame
    # `presence` in an instance model, whose mask tracking head predicts presence per track.
    unused_layer = "shallow" if overrides.get("model.manet.depths") == "deep" else None
    unused_layer = "readout.presence" if overrides.get("model.things") else unused_layer
    assert unused_names == {
        f"network.head.{unused_layer}.{suffix}" for suffix in ("weight", "bias") if unused_layer
    }


def test_choice_only_updates_only_selection_head(recipe_factory, tmp_path):
    run_training(plan_job(recipe_factory(choice_only=True, steps=2), str(tmp_path / "run")), CPU)
    initial_weights, final_weights = map(
        load_file, (find_model("rgbl").name, tmp_path / "run/model.safetensors")
    )
    changed_modules = {
        name.split(".")[0]
        for name in initial_weights
        if not initial_weights[name].equal(final_weights[name])
    }
    assert changed_modules == {"head"}


def test_loop_module_imports_neither_ray_nor_pyav():
    code = "import sys, uvos_stream.train.loop; print({'ray', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
