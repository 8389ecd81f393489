import os
import re
from pathlib import Path

import pytest
from support import python, torchrun

ROOT = Path(__file__).parents[1]
OUTPUTS = {
    "transformers_model.py": "One, two, three, four, five, ",
    "continuous_batching.py": "All 6 requests match",
    "shared_prefix.py": "The merged parts match",
    "sharded_context.py": "2 shards match",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path):
    model = [os.environ["TILEWAVE_TEST_MODEL"]] if "TILEWAVE_TEST_MODEL" in os.environ else []
    result = (torchrun if "torchrun" in path.read_text() else python)(path, *model)
    assert result.returncode == 0, result.stderr
    assert OUTPUTS[path.name] in result.stdout


def test_the_readmes_example(capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, {})
    assert re.match(r"attention: \w+ back end", capsys.readouterr().out)
