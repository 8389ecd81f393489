"""Small models, and ways to drive their engines."""

from dataclasses import replace

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tilewave.engine.core import Engine
from tilewave.engine.drafting.planner import Planner
from tilewave.engine.limits import Limits
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.request import Request
from tilewave.engine.sampling_options import SamplingOptions

CHARACTERS = [chr(code) for code in range(32, 127)]
TEMPLATE = """
{%- if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }} {{ message.content.split("#")[-1] }}
    {%- for call in message.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant {{ "#" if enable_thinking is false }}{% endif %}"""


def typist(folder, **settings):
    """Save a random Llama whose tokens are the printable characters. Its template drops the thinking before a `#`."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.LlamaConfig(vocab_size=97, **sizes | ends | {"initializer_range": 0.3} | settings)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.lm_head.weight[95:] = 0  # so that it writes no control token
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(CHARACTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<|turn|>", "<|end|>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE).save_pretrained(folder)
    return model.eval()


SMALL = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SMALL |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 1}
DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


def random_model(folder, config, maker=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = maker.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():  # so that biases and norms matter
        parameter.data.normal_(std=0.2 if parameter.ndim > 1 else 0.7)
    model.save_pretrained(folder, max_shard_size="100KB")
    return model.eval().requires_grad_(False)


def with_keys(keys):
    """A function that adds them to a GGUF writer."""

    def add(writer):
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in keys.items():
            adders.get(type(value), writer.add_array)(key, value)

    return add


def reciter(path, script, *, pre=None, template=None, extra=(), controls=(), gain=1.0, keys=None):
    """Write a GGUF model that follows each token of `script` with the next one, and any other token with the end.

    Its vocabulary is SentencePiece's, or with `pre` a byte-level one. The `extra` tokens are typed as ordinary text.
    """
    import gguf

    if pre:
        ordinary, spelled = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "34", *extra], []
    else:
        ordinary, spelled = ["▁", *CHARACTERS[1:], *extra], [f"<0x{byte:02X}>" for byte in range(256)]
    tokens, width = ["<unk>", "<s>", "</s>", *spelled, *ordinary, *controls], 32
    writer = gguf.GGUFWriter(path, "llama")
    for key in ("embedding_length", "feed_forward_length"):
        writer.add_uint32(f"llama.{key}", width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_tokenizer_model("gpt2" if pre else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6] * len(spelled) + [1] * len(ordinary) + [3] * len(controls))
    if pre:
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(["1 2", "3 4"])
    else:
        writer.add_token_scores([0.0] * len(tokens))
    if template:
        writer.add_chat_template(template)

    with_keys(keys(tokens) if keys else {})(writer)

    places = [script.index(token) + 1 if token in script[:-1] else 0 for token in tokens]
    head = np.zeros((len(tokens), width))
    head[[tokens.index(token) for token in ["</s>", *script[1:]]], range(len(script))] = gain
    tensors = {"token_embd": np.eye(width)[places], "output": head, "output_norm": np.ones(width)}
    tensors |= {f"blk.0.{part}_norm": np.ones(width) for part in ("attn", "ffn")}
    for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{part}"] = np.zeros((width, width))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def engine_of(
    model,
    *,
    pads=False,
    runs_ahead=False,
    plain_attention=False,
    prefix_cache=True,
    drafter=None,
    draft_tokens=None,
    **limits,
):
    """Another engine on a model's weights. On a GPU it always pads and runs ahead."""
    format = replace(model._runner.format, plain_attention=plain_attention)
    runner = NativeRunner(model._runner.decoder, format, Limits(model.context, **limits))
    runner.pads |= pads
    runner.runs_ahead |= runs_ahead
    planner = runner.planner(draft_tokens, looks_up=True)
    if drafter:
        planner = Planner([drafter(runner.table)], None, fixed=runner.limits.drafts, has_graphs=False)
    return Engine(runner, prefix_cache=prefix_cache, planner=planner)


def greedy(tokens, count, **fields):
    return Request(list(tokens), SamplingOptions(max_new_tokens=count), **fields)


def alone(engine, request):
    engine.add(request)
    while engine.busy:
        engine.step()
    return request


def fed(engine, sequences, prompts):
    """Each sequence's logits, when that many of its tokens come as a prompt, and the rest one at a time."""
    requests = [Request(tokens[:count], keep_logits=True) for tokens, count in zip(sequences, prompts, strict=True)]
    logits = {request: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for event in engine.step():
            if event.error:
                raise event.error
            logits[event.request].append(event.logits)
        for request, tokens in zip(requests, sequences, strict=True):
            if not request.unscheduled:
                request.tokens += tokens[len(request.tokens) :][:1]
    for request in requests:
        engine.abort(request)
    return [torch.cat(parts) for parts in logits.values()]
