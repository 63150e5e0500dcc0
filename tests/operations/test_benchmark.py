from benchmarks.operations import measure
from tests.operations.support import on_sqlite


@on_sqlite
def test_the_benchmark_redrives_everything_beside_a_live_relay(empty_url):
    figures = dict(measure(empty_url, 0.002))
    assert figures["until all of them are handled"] >= figures["redrive all"] > 0
    assert "page /" in figures
