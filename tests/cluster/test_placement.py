"""Both placements, on a cluster with two CPUs and one logical GPU."""

import pytest
import ray

import wormi_ray
from wormi_ray.cluster.actor_pool import start_world_model_actors
from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.config.resources import ResourceConfig
from wormi_ray.evaluation.evaluator import evaluate_episodes
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import run_generator


def collect_decisions(agent):
    env_factory = EnvironmentFactory("errands:Errands-v0")
    results = run_generator(evaluate_episodes(agent, env_factory, range(8), batch_size=3))
    decisions = [decision for result in results for decision in result.decisions]
    actions = [decision.action for decision in decisions]
    return actions, [model.attention for decision in decisions for model in decision.world_models]


@pytest.mark.parametrize("run_fixture", ["implanting_run", "mixed_architecture_run"])
def test_actors_match_fused_placement_on_gpu_fractions(cluster, request, run_fixture):
    run = RunDirectory(request.getfixturevalue(run_fixture))
    device_config = DeviceConfig("cpu", "fp32")
    expected_actions, expected_attention = collect_decisions(wormi_ray.load(run.directory))
    method = get_method(run, run.load_recipe())
    with start_world_model_actors(
        ResourceAllocator("auto", ResourceConfig()), method.get_loaders(device_config, 2)
    ) as executor:
        agent = method.load_agent(device_config, executor)
        actions, attention = collect_decisions(agent)
        assert actions == expected_actions and attention == pytest.approx(expected_attention, abs=1e-4)

        get_resources = lambda _: ray.get_runtime_context().get_assigned_resources()  # noqa: E731
        assigned_resources = ray.get(
            [handle.__ray_call__.remote(get_resources) for handle in executor.handles.values()]
        )
        assert assigned_resources == [{"CPU": 0.5, "GPU": 0.25}] * 3

        ray.kill(executor.handles["farm"], no_restart=False)
        assert collect_decisions(agent)[0] == expected_actions


def test_evaluate_reports_same_metrics_for_both_placements(run_cli, implanting_run):
    command = ("evaluate", implanting_run, "--split", "new", "--set", "device=auto", "--json")
    fused, actors = (
        run_cli(*command, "--set", f"placement={placement}").json() for placement in ("fused", "actors")
    )
    assert (fused.pop("protocol")["placement"], actors.pop("protocol")["placement"]) == ("fused", "actors")
    assert fused == actors


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("resources.actor_gpus=0.5", ["4 × (0.5 CPU and 0.5 GPU)", "has 2 CPU and 1 GPU"]),
        ("resources.actor_cpus=1", ["4 × (1 CPU and 0.25 GPU)", "has 2 CPU and 1 GPU"]),
        ("resources.task_gpus=2", ["1 CPU and 2 GPU", "has 2 CPU and 1 GPU"]),
    ],
)
def test_run_is_rejected_before_work_when_resources_do_not_fit(
    run_cli, cluster, recipe_file, tmp_path, setting, words
):
    settings = ["--set", "placement=actors", "--set", "device=auto", "--set", setting]
    run_cli("run", recipe_file, "--out", tmp_path / "run", *settings).assert_rejected(*words)
    assert not (tmp_path / "run").exists()


def test_placement_fails_when_cluster_is_full(run_cli, implanting_run):
    with ResourceAllocator("cpu", ResourceConfig()).reserve_bundles(1):
        run_cli("evaluate", implanting_run, "--set", "placement=actors").assert_rejected(
            "can't be placed", "free"
        )
