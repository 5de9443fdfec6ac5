"""User-supplied demonstrations and adapters."""

import pandas as pd
import pytest
import torch
import yaml
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import wormi_ray
from wormi_ray.lm.lora import attach_adapters
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.torch_utils.device import DeviceConfig

TOKENS = [0, 5, 9, 200, 17]


def write_adapter(directory, base, config):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(directory, save_embedding_layers=False)
    return model


def make_lora_config(**options):
    return LoraConfig(**{"r": 4, "init_lora_weights": False, "target_modules": "all-linear"} | options)


def test_run_builds_agent_from_table_when_recipe_has_no_environment(
    run_cli, implanting_run, recipe_file, tmp_path
):
    rows = pd.read_parquet(implanting_run / "episodes" / "farm")
    rows[["episode", "observation", "expert_action"]].to_csv(tmp_path / "farm.csv", index=False)
    run_cli(
        "import",
        tmp_path / "farm.csv",
        "--out",
        tmp_path / "farm",
        "--column",
        "action=expert_action",
        "--json",
    ).json()
    recipe = {
        key: yaml.safe_load(recipe_file.read_text())[key]
        for key in ("device", "world_models", "retrieval", "composer")
    }
    del recipe["retrieval"]["k"]
    (tmp_path / "mine.yaml").write_text(
        yaml.safe_dump(recipe | {"imported": {"farm": str(tmp_path / "farm")}})
    )
    run_cli(
        "run", tmp_path / "mine.yaml", "--out", tmp_path / "run", "--set", "composer.meta_steps=1", "--json"
    ).json()
    policy = wormi_ray.load(tmp_path / "run").policy()
    assert [policy("farm. fetch egg"), policy("you see egg")] == ["go coop", "take egg"]
    assert run_cli("evaluate", tmp_path / "run").assert_rejected("set env.id")


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("base", {"use_rslora": True}),
        ("base", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("other", {"fan_in_fan_out": True}),
    ],
)
def test_adapter_logits_match_peft(models, tmp_path, base, options):
    expected = write_adapter(tmp_path, models[base], make_lora_config(**options))(
        torch.tensor([TOKENS])
    ).logits[0]
    runner = ModelRunner(models[base], DeviceConfig("cpu", "fp32"))
    attach_adapters(runner, {"mine": tmp_path})
    torch.testing.assert_close(
        runner.compute_logits(runner.run([TokenSequence(TOKENS, adapter="mine")])),
        expected,
        atol=1e-4,
        rtol=1e-4,
    )


def test_implant_keeps_user_adapter_unchanged(run_cli, run_copy, models, tmp_path):
    write_adapter(tmp_path / "mine", models["base"], make_lora_config())
    pd.read_parquet(run_copy / "episodes" / "farm").replace("farm", "moon", regex=True).to_parquet(
        tmp_path / "moon.parquet"
    )
    run_cli(
        "implant",
        run_copy,
        tmp_path / "moon.parquet",
        "--name",
        "moon",
        "--adapter",
        tmp_path / "mine",
        "--json",
    ).json()
    run_cli("run", run_copy / "recipe.yaml", "--set", "world_models.implanting.steps=1", "--json").json()
    original_file = tmp_path / "mine" / "adapter_model.safetensors"
    stored_file = run_copy / "library" / "moon" / "adapter_model.safetensors"
    assert stored_file.read_bytes() == original_file.read_bytes()
    assert (
        wormi_ray.load(run_copy).decide([DecisionRequest(["moon. fetch hay"])])[0].world_models[0].name
        == "moon"
    )
    assert run_cli(
        "run", run_copy / "recipe.yaml", "--set", f"world_models.base={models['metaspace']}"
    ).assert_rejected("your adapter")


@pytest.mark.parametrize(
    ("base", "config", "words"),
    [
        ("metaspace", make_lora_config(), "is built on"),
        ("base", make_lora_config(use_dora=True), "use_dora"),
        ("base", make_lora_config(modules_to_save=["norm"]), "not a plain LoRA"),
        ("base", make_lora_config(target_modules=["lm_head"]), "fits no layer"),
        ("base", IA3Config(), "not a LoRA"),
    ],
)
def test_implant_rejects_unsupported_adapter(run_cli, run_copy, models, tmp_path, base, config, words):
    write_adapter(tmp_path / "mine", models[base], config)
    assert run_cli(
        "implant", run_copy, run_copy / "episodes" / "farm", "--name", "x", "--adapter", tmp_path / "mine"
    ).assert_rejected(words)
    assert not (run_copy / "library" / "x").exists()
