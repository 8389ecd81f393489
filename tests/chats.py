"""Real chat templates, and the reply that a parser makes of some pieces."""

import json
from functools import cache

import pytest
import transformers
from support import LLAMA_CPP
from tokenizers import Tokenizer, models

from tilewave.chat.families import FAMILIES
from tilewave.chat.parser import ReplyParser
from tilewave.chat.parts import CallArguments, CallBegun, CallEnded, Reasoning, Text
from tilewave.chat.template import ChatTemplate

NAMED = {type(family).__name__: family for family in FAMILIES}
TEMPLATES = sorted(path.stem for path in LLAMA_CPP.glob("models/templates/*.jinja")) if LLAMA_CPP else []

needs_templates = pytest.mark.skipif(LLAMA_CPP is None, reason="needs TILEWAVE_LLAMA_CPP")


@cache
def template(name):
    source = (LLAMA_CPP / f"models/templates/{name}.jinja").read_text()
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    return ChatTemplate(
        transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=source, **ends)
    )


def parsed(expected, pieces, is_cut=False, **options):
    """Its reasoning, its answer, and its complete calls."""
    parser = ReplyParser(expected, **options)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.end(is_cut)
    calls = []
    for part in parts:
        if isinstance(part, CallBegun):
            name, arguments = part.name, ""
        elif isinstance(part, CallArguments):
            arguments += part.text
        elif isinstance(part, CallEnded) and part.is_complete:
            calls.append((name, json.loads(arguments)))
    return *("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Text)), calls
