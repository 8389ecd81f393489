"""`load`: from a file, a folder or a Hugging Face id to a model that is ready to run."""

import os
from dataclasses import replace
from typing import Any

import torch

from tilewave import checkpoints, models
from tilewave.checkpoints.safetensors import SafetensorsCheckpoint
from tilewave.engine import warm_up
from tilewave.engine.core import Engine
from tilewave.engine.requester import Abilities
from tilewave.engine.runner import Runner
from tilewave.errors import UnsupportedError
from tilewave.loading import vision
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.catalog import LocalModel
from tilewave.loading.options import LoadOptions
from tilewave.loading.precision import activation_type
from tilewave.loading.prompt_files import PromptFiles
from tilewave.model import Model
from tilewave.runtime.keywords import keywords_of

_NATIVE_ONLY = {
    "cache_tokens needs": ["cache_tokens"],
    "step_tokens needs": ["step_tokens"],
    "k_format and v_format need": ["k_format", "v_format"],
    "activation_bits needs": ["activation_bits"],
    "gpu_memory needs": ["gpu_memory"],
    "cpu_expert_layers needs": ["cpu_expert_layers"],
    "cache_dir needs": ["cache_dir"],
    "tensor_split needs": ["tensor_split"],
}


@keywords_of(LoadOptions)
def load(source: str | os.PathLike[str], **options: Any) -> Model:
    """Load a language model: a GGUF file, a folder of safetensors, or a Hugging Face id.

    It goes to the GPU if there is one, in 16 bits, and else to the CPU in float32. `k_format` and `v_format` quantize
    the KV cache. `context` limits a sequence's tokens, by default to the trained length. docs/models.md has the rest.
    """
    return load_with(source, LoadOptions(**options))


def load_with(source: str | os.PathLike[str] | LocalModel, options: LoadOptions) -> Model:
    if (
        torch.cuda.is_available()
        and str(options.device or "cuda").startswith("cuda")
        and options.backend not in ("cpu", "torch")
    ):
        warm_up.begin_importing_triton()
    device = options.chosen_device()
    checkpoint = source.open(options.mmap) if isinstance(source, LocalModel) else checkpoints.find(source, options.mmap)
    runner: Runner
    planner, placement, files = None, "", None
    abilities = Abilities("it runs in transformers", "it runs in transformers")
    if models.needs_transformers(checkpoint):
        runner = _in_transformers(checkpoint, device, options)
        tokenizer = checkpoint.tokenizer()
    else:
        blueprint = Blueprint.of(checkpoint, options).with_drafts()
        tokenizer = checkpoint.tokenizer()  # which refuses a vocabulary before any weight is read
        encoder = vision.find(
            checkpoint, replace(blueprint.skeleton, device=blueprint.device, layout=blueprint.layout), options
        )
        abilities = Abilities(encoder, checkpoint.pooling(), not checkpoint.lacks_head)
        draft = blueprint.draft.weights.checkpoint if blueprint.draft else None
        tower = None if isinstance(encoder, str) else encoder.checkpoint
        saved = PromptFiles(options, [checkpoint, draft, tower]) if options.cache_dir else None
        runner, placement = blueprint.runner(), blueprint.fit.description
        files = saved.open(runner) if saved else None
        planner = runner.planner(options.draft_tokens, looks_up=options.draft != "mtp")
    suppressed = tokenizer.suppressed_tokens
    engine = Engine(
        runner, prefix_cache=options.prefix_cache, suppressed_tokens=suppressed, planner=planner, files=files
    )
    if runner.device.type == "cuda":  # steps run on the default stream, and this may be another
        torch.cuda.current_stream(runner.device).synchronize()
    return Model(engine, tokenizer, abilities, placement)


def _in_transformers(checkpoint: SafetensorsCheckpoint, device: torch.device, options: LoadOptions) -> Runner:
    dtype = activation_type(options, device, checkpoint)
    for words, names in _NATIVE_ONLY.items():
        if any(getattr(options, name) is not None for name in names):
            raise UnsupportedError(f"{words} one of the architectures {', '.join(models.SAFETENSORS)}")
    layers = checkpoint.get("num_hidden_layers", "n_layer", default=1)
    if device.type == "cuda" and options.gpu_layers is not None and options.gpu_layers <= layers:
        raise UnsupportedError(f"gpu_layers needs one of the architectures {', '.join(models.SAFETENSORS)}")
    if options.draft not in ("auto", None) or options.draft_tokens:
        raise UnsupportedError(f"drafts need one of the architectures {', '.join(models.SAFETENSORS)}")
    from tilewave.engine.transformers_runner import TransformersRunner  # transformers takes seconds to import

    return TransformersRunner(checkpoint, device, dtype, options.context, options.sequences, options.backend)
