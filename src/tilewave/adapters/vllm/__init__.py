"""vLLM's entry point. It adds a name for `--attention-backend`, and imports nothing until that is chosen."""

NAME = "TILEWAVE"


def register() -> None:
    """An older vLLM takes no new names. It must go on working, and will say that it does not know this one."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        return
    if hasattr(AttentionBackendEnum, "register") and NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.backend.TilewaveBackend")
        # A worker unpickles its settings before it loads any plugin, so the name has to register itself there.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda _: (_registered, ())


def _registered() -> object:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[NAME]
