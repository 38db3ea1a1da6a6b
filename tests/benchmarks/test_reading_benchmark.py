from benchmarks.reading import measure_reading


def test_benchmark_reads_every_row_of_both_logs():
    result = measure_reading(rows=12_000)
    assert (result["tenth"]["rows"], result["full"]["rows"]) == (1200, 12_000)
