import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_a_custom_embedding_trains_under_a_custom_loss(capsys):
    assert 0 < float(re.search(r"grew to (\S+)", printed("custom_training.py", capsys))[1]) < 1


def test_the_policy_finds_the_key_that_reaches_its_goal(capsys):
    assert "Pressing D" in printed("policy_loop.py", capsys)
