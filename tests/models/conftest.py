import os

import pytest


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model. Where Hugging Face is out of reach, TILEWAVE_TEST_MODEL names a copy."""
    from tilewave.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(os.environ.get("TILEWAVE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))
    checkpoint.open()
    return checkpoint.folder.resolve()
