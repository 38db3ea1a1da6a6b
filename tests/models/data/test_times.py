"""Times are read however they are written, and give a series its order, gaps and filling."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from edgefl_models.data import Columns, hold_out, read_table
from edgefl_models.data.given_rows import table_of
from edgefl_models.data.table import Timing
from edgefl_models.data.times import measure_clock, recordings
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

MARCH = 1709251200
STEADY = Timing(step=1, gap_steps=3.5, drops_repeats=True, inputs=("x",), window=4)


def table(times, values=None, **columns):
    values = range(len(times)) if values is None else values
    rows = [{"at": at, "x": x} for at, x in zip(times, values, strict=True)]
    return table_of(rows, Columns(numbers=("x",), time="at", **columns), strip=True)


def runs(found):
    series = recordings(found, None, 4, gather=False)
    return [run.tolist() for run in np.split(series.ordered(found.numbers["x"]), series.breaks)]


@pytest.mark.parametrize(
    ("spelling", "hours_ahead"),
    [
        ("%Y-%m-%dT%H:%M:%S.%f123Z", 0),
        ("%Y-%m-%dT%H:%M:%S+01:00[Europe/Berlin]", 1),
        ("%Y-%m-%d %H:%M:%S -0500 EST", -5),
        ("%Y-%m-%d %H:%M:%S CEST", 2),
        ("%Y-%m-%d %H:%M UTC+5:30", 5.5),
        ("%Y-%m-%d_%H-%M-%S", 0),
        ("%Y.%m.%d %H:%M:%S", 0),
        ("%Y%m%dT%H%M%SZ", 0),
        ("%Y%m%d%H%M%S", 0),
        ("%Y%m%d%H%M", 0),
        ("%a, %d %b %Y %H:%M:%S GMT", 0),
        ("%a %b %e %H:%M:%S %Y", 0),
        ("%d/%b/%Y:%H:%M:%S +0000", 0),
        ("%d-%b-%y %H:%M", 0),
        ("%d.%m.%y %H:%M", 0),
        ("%m/%d/%y %I:%M\u202f%p", 0),
    ],
)
def test_spelling_and_zone_give_the_same_moment(spelling, hours_ahead):
    first = datetime(2024, 3, 1) + timedelta(hours=hours_ahead)
    cells = [(first + timedelta(hours=n)).strftime(spelling) for n in range(60)]
    assert table(cells).times.round(3).tolist() == [MARCH + 3600 * n for n in range(60)]


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
def test_epoch_is_read_in_any_unit(unit):
    assert table([MARCH * unit, (MARCH + 5) * unit]).times.round(3).tolist() == [MARCH, MARCH + 5]


def test_eight_digits_are_dates_only_if_all_can_be():
    assert table([20240229, 20240301]).times.tolist() == [MARCH - 86400, MARCH]
    assert table([20240229, 20240279]).times.tolist() == [20240229, 20240279]


def test_day_and_month_are_in_doubt_until_a_date_or_the_job_settles_them(tmp_path):
    def read(*dates, **options):
        (path := tmp_path / "a.csv").write_text("at,x\n" + "".join(f"{at},1\n" for at in dates))
        return read_table(path, numbers=["x"], time="at", strict_time=True, **options)

    assert read("03/01/2024", "03/02/2024").date_doubt == (0, False, False)
    assert read("03/01/2024", "03/13/2024").date_doubt is None
    settled = read("01/03/2024", "01/04/2024", day_first=True)
    assert (settled.times[0], settled.date_doubt) == (MARCH, None)
    with pytest.raises(EdgeflError, match="line 4: the other dates have the day first"):
        read("13/01/2024", "14/01/2024", "01/15/2024")


@pytest.mark.parametrize(
    ("times", "values", "expected", "counts"),
    [
        ([0, 1, 4, 8, 9], None, [[0, 1, 2], [3, 4]], {"gap in time": 1}),
        ([0, 1, 1, 2], None, [[0, 1, 3]], {"repeated time": 1}),
        ([0, 1, 3, 2, 4, 5, 6], None, [[0, 1, 3, 2, 4, 5, 6]], {"time out of order": 1}),
        (
            [*range(6), *range(2, 8)],
            [*range(6), *range(2, 8)],
            [[*range(8)]],
            {"time out of order": 1, "repeated time": 4},
        ),
        (
            [*range(5), *range(5)],
            None,
            [[*range(5)], [*range(5, 10)]],
            {"time out of order": 1, "gap in time": 1},
        ),
    ],
    ids=["gap", "repeat", "late-row", "overlapping-exports", "clock-restarts"],
)
def test_irregular_times_are_handled_and_counted(times, values, expected, counts):
    found = table(times, values, timing=STEADY)
    assert runs(found) == expected
    assert recordings(found, None, 4, gather=False).counts == counts


def test_short_gaps_are_filled_from_earlier_rows_only():
    timing = STEADY._replace(fill=2, gap_steps=3.5)
    times = [0, 3, 4, 5, 6, 7, 20, 21, 21]
    found = table(times, [10, 11, None, None, None, 12, None, 13, 14], timing=timing)
    assert str(runs(found)) == str(
        [[10.0, 10.0, 10.0, 11.0, 11.0, 11.0, np.nan, 12.0], [np.nan, 13.0]]
    )
    series = recordings(found, None, 4, gather=False)
    assert (found.filled_cells, np.flatnonzero(series.copies).tolist()) == (2, [1, 2])
    assert series.places(found.rows).tolist() == [0, 3, 4, 5, 6, 7, 8, 9, 9]


def test_rows_that_come_faster_than_the_clock_ticks_are_all_kept():
    times = [n // 5 for n in range(50)]
    timing = Timing(**measure_clock(table(times), None, 4))
    assert runs(table(times, timing=timing)) == [[*range(50)]]
    doubled = [n // 2 for n in range(50)]
    assert measure_clock(table(doubled, doubled), None, 4)["drops_repeats"]


def test_sensor_that_reports_on_change_has_no_gap_at_each_pause():
    times = np.random.default_rng(0).exponential(60, 200).cumsum()
    assert len(runs(table(times, timing=Timing(**measure_clock(table(times), None, 4))))) == 1


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("machines", [0, 5])
def test_series_is_held_out_by_time_whatever_the_seed(tmp_path, seed, machines):
    rows = [f"{MARCH + n},m{m},{n},{n % 7}.5\n" for n in range(400) for m in range(machines or 1)]
    (path := tmp_path / "a.csv").write_text("at,machine,x,y\n" + "".join(rows))
    order = {"time": "at", "group": "machine"} if machines else {}
    data = DataSettings(task="regress", inputs=("x",), target="y", window=4, **order)
    parts = hold_out(path, data, tmp_path / "out", seed)
    train, test = (read_table(part, numbers=["x"]).numbers["x"] for part in parts)
    assert train.max() < test.min() and len(test) == 80 * (machines or 1)
