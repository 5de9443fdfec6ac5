"""Validates the shipped Serve and KubeRay files against the Serve and Kubernetes schemas."""

from pathlib import Path

import kubernetes_validate
import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from wormi_ray.cluster.serve import DEPLOYMENT_NAME
from wormi_ray.cluster.serve_mends import CONTROLLER_VARIABLES
from wormi_ray.cluster.timeouts import SERVE_TIMEOUTS
from wormi_ray.serving.application import ServeConfig

CONFIGS = {
    file.stem: yaml.safe_load(file.read_text())
    for file in Path(__file__).parents[2].glob("serve_apps/*.yaml")
}


@pytest.mark.parametrize("name", ["household", "racing", "together", "kuberay-service"])
def test_serve_config_is_valid(name):
    tree = (
        yaml.safe_load(CONFIGS[name]["spec"]["serveConfigV2"]) if "spec" in CONFIGS[name] else CONFIGS[name]
    )
    config = ServeDeploySchema.model_validate(tree)
    assert ServeConfig(**config.applications[0].args).runs
    assert {deployment.name for deployment in config.applications[0].deployments} <= {DEPLOYMENT_NAME}
    assert config.controller_options.runtime_env["env_vars"] == CONTROLLER_VARIABLES | SERVE_TIMEOUTS
    assert config.http_options.host == "127.0.0.1" or "WORMI_TOKEN" in str(CONFIGS[name])


@pytest.mark.parametrize(
    ("name", "key"), [("kuberay-job", "rayClusterSpec"), ("kuberay-service", "rayClusterConfig")]
)
def test_kuberay_pod_templates_are_valid(name, key):
    cluster = CONFIGS[name]["spec"][key]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        assert kubernetes_validate.validate(pod, "1.33", strict=True)


@pytest.mark.parametrize(
    ("name", "key"), [("kuberay-job", "rayClusterSpec"), ("kuberay-service", "rayClusterConfig")]
)
def test_kuberay_manifest_enables_token_authentication(name, key):
    cluster = CONFIGS[name]["spec"][key]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]  # required by authOptions
