"""Gives the tiny Flash-Next a prediction block. transformers has none, so its own layer is fed as llama.cpp's is."""

import shutil

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

SIZE, STREAMS = 32, 4


def with_prediction_block(source, folder, text):
    """Write both types of file, and return the drafts' logits [depth, anchor]. The block copies the last layer."""
    random = torch.Generator().manual_seed(2)  # with which no query's blocks tie for the last place
    shapes = {"fc_embedding": (SIZE, SIZE), "fc_hidden": (SIZE, SIZE)}
    shapes |= {"pre_fc_norm_embedding": (SIZE,), "pre_fc_norm_hidden": (STREAMS * SIZE,)}
    own = {name: torch.randn(shape, generator=random) / 5 for name, shape in shapes.items()}

    tensors = load_file(source / "model.safetensors")
    for old, new in (("model.layers.1.", "mtp.layers.0."), ("model.hyper_", "mtp.hyper_")):
        tensors |= {name.replace(old, new): tensor.clone() for name, tensor in tensors.items() if name.startswith(old)}
    save_file(tensors | {f"mtp.{name}.weight": tensor for name, tensor in own.items()}, folder / "model.safetensors")
    shutil.copyfile(source / "config.json", folder / "config.json")
    _write_gguf(gguf.GGUFReader(source / "model.gguf"), folder / "model.gguf", own)
    return _draft_logits(source, own, torch.tensor(text + [0] * 3))


def _write_gguf(reader, path, own):
    writer = gguf.GGUFWriter(path, "qwen4exp")
    changed = {"block_count": 3, "attention.compress_ratios": [0, 4, 4]}
    for name, field in reader.fields.items():
        if name.startswith("qwen4exp."):
            writer.add_key_value(name, changed.get(name.removeprefix("qwen4exp."), field.contents()), *field.types)
    writer.add_uint32("qwen4exp.nextn_predict_layers", 1)
    for tensor in reader.tensors:
        copied = tensor.name.replace("blk.1.", "blk.2.").replace("output_hc", "blk.2.nextn.hc_head")
        for name in {tensor.name, copied}:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.add_tensor("blk.2.nextn.eh_proj.weight", torch.cat([own["fc_embedding"], own["fc_hidden"]], 1).numpy())
    writer.add_tensor("blk.2.nextn.enorm.weight", (own["pre_fc_norm_embedding"] + 1).numpy())
    writer.add_tensor("blk.2.nextn.hnorm.weight", (own["pre_fc_norm_hidden"] + 1).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def _draft_logits(source, own, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    layer, seen = model.model.layers[1], []
    layer.register_forward_hook(lambda _, __, streams: seen.append(streams[0]))
    model(tokens[None], use_cache=False)
    of_target = torch.cat([torch.zeros(1, STREAMS * SIZE), seen[-1]])

    def feed(_, arguments):
        embedded = rms_norm(
            model.model.embed_tokens(tokens[: len(states)]), [SIZE], own["pre_fc_norm_embedding"] + 1, 1e-6
        )
        normed = rms_norm(states.view(-1, STREAMS, SIZE), [SIZE], None, 1e-6) * (own["pre_fc_norm_hidden"] + 1).view(
            -1, SIZE
        )
        streams = (embedded @ own["fc_embedding"].T)[:, None] + normed @ own["fc_hidden"].T
        return streams.flatten(1)[None], *arguments[1:]

    layer.register_forward_pre_hook(feed)
    logits = torch.zeros(3, len(tokens) - 4, model.config.vocab_size)
    for anchor in range(logits.shape[1]):
        states = of_target[: anchor + 2]
        for depth in range(3):
            logits[depth, anchor] = model(tokens[None, : len(states)], use_cache=False).logits[0, -1]
            states = torch.cat([states, seen[-1][-1:]])
    return logits
