"""Runs examples/electricity.py, and compares its table with reference figures and the docs."""

from pathlib import Path

from test_examples import run_example

PAGE = Path(__file__).parents[1] / "docs" / "monitoring.md"


def test_electricity_prints_the_expected_table(shared_data):
    result = run_example("electricity.py", shared_data / "elec_scored.parquet")
    assert result.returncode == 0, result.stderr
    table = result.stdout.split("\n\n")[0]
    assert "| calibrate once | 76.7% | 1.09 | 54.3% |" in table
    assert "| window=30, learning_rate=0 | 89.4% | 1.42 | 82.7% |" in table
    assert "| window=30, learning_rate=0.1 | 90.0% | 1.43 | 86.4% |" in table
    assert "| the same, labels 7 days late | 90.0% | 1.48 |" in table
    assert table in PAGE.read_text(encoding="utf-8")
    assert "broken guarantee since 1997-03-12" in result.stdout
    assert result.stdout.endswith("Equal to the history from one call: True\n")
