import re

from test_examples import run_example


def test_review_routing_sends_errors_to_review():
    result = run_example("review_routing.py")
    assert result.returncode == 0, result.stderr
    automatic, review = re.findall(r"(\d+) rows, and the model is wrong in (.*)%", result.stdout)
    assert int(automatic[0]) > int(review[0])
    assert float(automatic[1]) <= 3 < float(review[1])


def test_yeast_reaches_recall_floor(shared_data):
    result = run_example("yeast.py", shared_data / "yeast_scored.parquet")
    assert result.returncode == 0, result.stderr
    probable, mean = map(float, re.findall(r"\| ([\d.]+)% \|", result.stdout))
    assert probable > max(90, mean)
    assert 88 < mean < 92
