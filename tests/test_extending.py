import re
from pathlib import Path

import cocolab
from tests.support import assert_matches

ROOT = Path(cocolab.__file__).parent.parent
PAGE = (ROOT / "docs" / "extending.md").read_text()


def test_the_examples_run_and_agree_with_torch():
    page = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, page)
    x = page["example"]
    assert_matches(page["own"](x), page["pruned"](x))
    assert_matches(page["in_the_plan"](x), page["soft"](x))
    assert_matches(page["gate"](x), page["Gate"]()(x))
    assert "softsign" in [rewrite.rule for rewrite in page["graph"].rewrites]
