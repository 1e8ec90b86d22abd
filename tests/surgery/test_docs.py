import re
from pathlib import Path


def test_the_examples_run_and_print_what_they_say(capsys):
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "restructure.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL))
    # Fewer steps than the default, to keep the suite short.
    exec(code.replace("student=", "steps=5, student="), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", code)
