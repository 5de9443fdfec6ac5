"""Validation and download of a recipe's pretrained models, before any work starts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from wormi_ray.implanting.composer.metadata import ComposerMetadata
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.implanting.pipeline.pinning import get_model_sources
from wormi_ray.lm.architectures import VISION_LANGUAGE_MODEL_TYPES
from wormi_ray.storage.model_revisions import MODEL_FILE_PATTERNS, describe_error, split_source
from wormi_ray.utils.errors import BadInput


@dataclass(frozen=True)
class ModelDimensions:
    """The size of a pretrained model, from its `config.json`."""

    source: str
    revision: str | None
    layer_count: int
    hidden_size: int

    @classmethod
    def load(cls, source: str, setting: str) -> Self:
        """Read the dimensions of `source`, the value of the recipe key `setting`.

        This avoids transformers, whose import would delay the rejection of an invalid recipe by seconds.
        """
        source, revision = split_source(source)
        try:
            config_file = Path(source, "config.json")
            if not Path(source).is_dir():
                config_file = Path(hf_hub_download(source, config_file.name, revision=revision))
            config = json.loads(config_file.read_bytes())
        except Exception as error:  # the Hub's HTTP client raises errors that are not OSError
            raise BadInput(f"{setting}: can't read the model {source}: {describe_error(error)}") from error
        if config.get("model_type") in VISION_LANGUAGE_MODEL_TYPES and setting != "composer.reasoner":
            raise BadInput(f"{setting}: {source} is a vision-language model, which only the reasoner can be")
        config = config.get("text_config", config)

        def get_first_value(*keys: str) -> Any:
            if not (values := [config[key] for key in keys if key in config]):
                raise BadInput(f"{setting}: the configuration of {source} has no {keys[0]}")
            return values[0]

        layer_count = get_first_value("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        hidden_size = get_first_value("hidden_size", "n_embd", "d_model", "n_embed", "dim")
        return cls(source, revision, layer_count, hidden_size)

    def resolve_layer(self, index: int, setting: str) -> int:
        """Return the non-negative form of the layer `index`, the value of the recipe key `setting`."""
        if not -self.layer_count <= index < self.layer_count:
            raise BadInput(f"{setting}: {self.source} has no layer {index}, only 0 to {self.layer_count - 1}")
        return index % self.layer_count


def check_models(recipe: ImplantingRecipe) -> ComposerMetadata:
    """Check `recipe` against its models' dimensions, and return the metadata of an untrained composer."""
    config = recipe.composer
    base = ModelDimensions.load(recipe.world_models.base, "world_models.base")
    reasoner = ModelDimensions.load(config.reasoner, "composer.reasoner")
    layers = [
        (
            base.resolve_layer(world_layer, "composer.layers"),
            reasoner.resolve_layer(reasoner_layer, "composer.layers"),
        )
        for world_layer, reasoner_layer in config.layers
    ]
    reasoner_layers = [reasoner_layer for _, reasoner_layer in layers]
    if len(set(reasoner_layers)) < len(layers):
        raise BadInput(f"composer.layers names one of the reasoner's layers twice: {reasoner_layers}")
    if reasoner.hidden_size % config.heads:
        raise BadInput(
            f"composer.heads is {config.heads}, but must divide the reasoner's hidden size, "
            f"{reasoner.hidden_size}"
        )
    ModelDimensions.load(recipe.retrieval.embedder, "retrieval.embedder")
    return ComposerMetadata(
        base=base.source,
        reasoner=reasoner.source,
        base_revision=base.revision,
        reasoner_revision=reasoner.revision,
        world_width=base.hidden_size,
        width=reasoner.hidden_size,
        heads=config.heads,
        fusion=config.fusion,
        slots=max(recipe.retrieval.k, *config.subset_sizes) if config.fusion == "concat" else 0,
        layers=sorted(layers, key=lambda pair: pair[1]),
    )


def download_models(recipe: ImplantingRecipe) -> None:
    """Download the uncached models of `recipe` once, in the driver, where the progress is visible."""
    for name, revision in set(map(split_source, get_model_sources(recipe))):
        if not (Path(name).is_dir() or _is_cached(name, revision)):
            try:
                snapshot_download(
                    name, revision=revision, allow_patterns=MODEL_FILE_PATTERNS, ignore_patterns="*/*"
                )
            except Exception as error:  # the Hub's HTTP client raises errors that are not OSError
                raise OSError(f"can't download {name}: {describe_error(error)}") from error


def _is_cached(source: str, revision: str | None) -> bool:
    def find_cached_file(name: str) -> str | None:
        path = try_to_load_from_cache(source, name, revision=revision)
        return path if isinstance(path, str) else None

    index_file = find_cached_file("model.safetensors.index.json")
    weight_files = (
        set(json.loads(Path(index_file).read_bytes())["weight_map"].values())
        if index_file
        else ["model.safetensors"]
    )
    return all(map(find_cached_file, ["tokenizer_config.json", *weight_files]))
