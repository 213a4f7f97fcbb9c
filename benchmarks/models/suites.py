"""Builds the models of each library, randomly initialised, and inputs for them."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.models.jobs import Job
from benchmarks.models.settings import Settings

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# The module that each suite needs. TorchBench's is imported from the user's checkout.
LIBRARIES = {
    "torchvision": "torchvision",
    "timm": "timm",
    "huggingface": "transformers.modeling_utils",
}
# A type of model gets the first head that it has.
_HEADS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "AutoModelForSeq2SeqLM",
    "MASKED_LM": "AutoModelForMaskedLM",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "IMAGE_CLASSIFICATION": "AutoModelForImageClassification",
}


class Model(NamedTuple):
    module: torch.nn.Module
    batch_size: int
    draw: Callable[[int], Inputs]  # new inputs of a batch size


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def all_names(suite: str, checkout: Path | None) -> list[str]:
    """Every model that the library has."""
    if suite == "torchbench":
        assert checkout is not None
        return sorted(x.parent.name for x in checkout.glob("torchbenchmark/models/*/__init__.py"))
    if suite == "huggingface":
        return sorted({name for task in _HEADS for name in _types_for(task)})
    library = importlib.import_module(suite)
    return library.list_models() if suite == "timm" else library.models.list_models(library.models)


def load(job: Job) -> Model:
    if job.suite == "torchbench":
        return _torchbench(job)
    loader = {"torchvision": _torchvision, "timm": _timm, "huggingface": _huggingface}[job.suite]
    module, draw = loader(job.model, job.settings)
    return Model(module, job.settings.batch_size or 1, draw)


_Loaded = tuple[torch.nn.Module, Callable[[int], Inputs]]


def _images(channels: int, side: int) -> Callable[[int], Inputs]:
    return lambda batch: ((torch.randn(batch, channels, side, side),), {})


def _torchvision(name: str, settings: Settings) -> _Loaded:
    module = importlib.import_module("torchvision").models.get_model(name, **settings.arguments)
    return module, _images(3, settings.size or 224)


def _timm(name: str, settings: Settings) -> _Loaded:
    timm = importlib.import_module("timm")
    arguments = dict(settings.arguments)
    if settings.size and timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        arguments["img_size"] = settings.size
    module = timm.create_model(name, **arguments)
    channels, _, side = module.pretrained_cfg["input_size"]
    return module, _images(channels, settings.size or side)


def _types_for(task: str) -> Mapping[str, str]:
    tables = importlib.import_module("transformers.models.auto.modeling_auto")
    return getattr(tables, f"MODEL_FOR_{task}_MAPPING_NAMES")


def _huggingface(name: str, settings: Settings) -> _Loaded:
    transformers = importlib.import_module("transformers")
    kind = transformers.CONFIG_MAPPING[name]
    # The suite's defaults name the sizes of many types, so each takes those that it has.
    known = kind().to_dict()
    given = {kind.attribute_map.get(key, key): value for key, value in settings.arguments.items()}
    config = kind(**{key: value for key, value in given.items() if key in known})
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    head = next(head for task, head in _HEADS.items() if name in _types_for(task))
    module = getattr(transformers, head).from_config(config)
    parameters = inspect.signature(module.forward).parameters
    length = settings.size or 128

    def images(batch: int) -> Inputs:
        side = getattr(config, "image_size", 224)
        labels = torch.randint(config.num_labels, (batch,))
        return (), {"pixel_values": torch.randn(batch, 3, side, side), "labels": labels}

    def tokens(batch: int) -> Inputs:
        words = torch.randint(3, config.get_text_config().vocab_size, (batch, length))
        mask = torch.ones_like(words)
        mask[-1, length - length // 4 :] = 0
        labels = words.masked_fill(mask == 0, -100)
        cache = {"use_cache": False} if "use_cache" in parameters else {}
        return (), {"input_ids": words, "attention_mask": mask, "labels": labels, **cache}

    return module, tokens if "input_ids" in parameters else images


def _torchbench(job: Job) -> Model:
    assert job.torchbench is not None
    os.chdir(job.torchbench)  # its models find their data from there
    sys.path.insert(0, str(job.torchbench))
    benchmark = importlib.import_module(f"torchbenchmark.models.{job.model}").Model(
        test="train" if job.training else "eval",
        device="cpu",
        batch_size=job.settings.batch_size,
        **job.settings.arguments,
    )
    module, example = benchmark.get_module()
    given = benchmark.batch_size
    if isinstance(example, torch.Tensor):
        example = (example,)
    inputs = ((), example) if isinstance(example, Mapping) else (tuple(example), {})

    def draw(batch: int) -> Inputs:
        """Only the model knows what inputs are valid, so a batch is rows of its example."""
        rows = torch.randperm(max(batch, given))[:batch] % given
        return map_tensors(lambda x: x[rows] if x.shape[:1] == (given,) else x.clone(), inputs)

    return Model(module, given, draw)
