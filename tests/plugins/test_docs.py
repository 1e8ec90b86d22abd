import re
from pathlib import Path


def test_the_page_s_code_runs_and_prints_what_it_says(capsys):
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "plug-ins.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL))
    exec(code, {"__name__": __name__})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", code)
