import re
import subprocess
import sys

from support import REPOSITORY


def test_the_readmes_example_prints_what_it_says(server):
    (example,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)
    printed = subprocess.run(
        [sys.executable, "-c", example], check=True, capture_output=True, text=True
    ).stdout
    assert printed.split() == ["1", "10", "100", "10"]
