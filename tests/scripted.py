"""A model that recites scripts, behind a chat template in Qwen's form."""

from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = """
{%- for tool in tools or [] %}<|turn|>{{ tool | tojson }}{% endfor %}
{%- for message in messages %}<|turn|>{{ message.role }}: {{ message.reasoning_content }}{{ message.content }}
    {%- for call in message.tool_calls -%}
        <tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
    {%- endfor %}
{%- endfor %}"""
# The script is `result` after a tool's, or else the one that `cue` names, or else `question`.
CUE = """{%- if add_generation_prompt -%}
    <cue {{ "result" if messages[-1].role == "tool" else cue or "question" }}>
{%- endif %}"""


def _spelled(text):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def tokenizer_of(pieces=(), controls=(), template=TEMPLATE):
    """Its tokens are the bytes, and `pieces` that only the model can write."""
    vocabulary = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map(_spelled, pieces)])
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end of turn|>", "<|turn|>", *controls])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end of turn|>", chat_template=template
    )


def reciter(folder, scripts, template=TEMPLATE, context=65536):
    """Each script is a list of pieces. The model knows only its last token, so a piece has one successor."""
    cues = [f"<cue {name}>" for name in scripts]
    tokenizer = tokenizer_of([piece for script in scripts.values() for piece in script], cues, template + CUE)
    lines = [[cue, *map(_spelled, script)] for cue, script in zip(cues, scripts.values(), strict=True)]
    successors = dict(pair for line in lines for pair in pairwise(tokenizer.convert_tokens_to_ids(line)))
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=context, **sizes, **ends)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    embeddings[:, 0], head[tokenizer.eos_token_id, 0] = 1, 5
    for place, (token, successor) in enumerate(successors.items(), 1):
        embeddings[token], head[successor, place] = torch.eye(64)[place], 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
