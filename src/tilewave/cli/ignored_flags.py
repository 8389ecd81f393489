"""Flags of llama.cpp that would change nothing here, so that its users' command lines work.

They ask for what tilewave always does, or tune a part that it does not have. Each maps to a pattern for its value.
"""

_SWITCH, _NUMBER = "", r"-?\d+"


def _each(names: str, value: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), value)


_OF_BOTH = {
    **_each("--jinja --no-context-shift --warmup --no-warmup --perf --no-perf --no-display-prompt", _SWITCH),
    **_each("-kvo --kv-offload --op-offload --repack --no-repack --swa-full --mmproj-auto --mmproj-offload", _SWITCH),
    **_each("-tb --threads-batch --poll --prio -fitt --fit-target -fitc --fit-ctx", r"[\d.,-]+"),
    **_each("-ctxcp --ctx-checkpoints --swa-checkpoints", _NUMBER),
    **_each("-fit --fit --log-colors", "on|off|auto"),
    **_each("-sm --split-mode", "layer"),
    **_each("-mg --main-gpu", "0"),
}
_OF_THE_SERVER = {
    **_each("-cb --cont-batching -kvu --kv-unified --cache-prompt --metrics --no-slots --webui --ui", _SWITCH),
    **_each("--embedding --embeddings --models-autoload --prefill-assistant --log-timestamps --log-prefix", _SWITCH),
    **_each("--cache-reuse --threads-http", _NUMBER),
    **_each("-sps --slot-prompt-similarity", r"[\d.]+"),
    **_each("--reasoning-format", "auto|deepseek"),
    **_each("-n --predict --n-predict -s --seed", "-1"),
}
OF_COMMANDS = {"run": _OF_BOTH, "serve": _OF_BOTH | _OF_THE_SERVER}
