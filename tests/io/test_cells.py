import datetime as dt

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covary.io.schema import Reading
from covary.io.sheets import Sheet


def read(cells, **options):
    return Sheet(pa.table({"c": cells}), reading=Reading(**options)).typed("c").to_pylist()


def hours(*counts):
    return [dt.timedelta(hours=count) for count in counts]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["-.30", "***", "N/A", "#DIV/0!", "", "+1E3"], [-0.3, None, None, None, None, 1000]),
        (["4.91%", "-1.5 %", "0"], [4.91, -1.5, 0]),
        (["(1,200.50)", "£3", "−2"], [-1200.5, 3, -2]),
        (["1.234,5 €", "1.000 €"], [1234.5, 1000]),
        (["12,34,567.5", "1'000"], [1234567.5, 1000]),
        (["12.5 kg", "3 kg", "４kg"], [12.5, 3, 4]),
        (["1st", "2nd", "1st", "1st"], ["1st", "2nd", "1st", "1st"]),
        (["10-19", "20-29"], ["10-19", "20-29"]),
        (["<18", "18-64", "65+"], ["<18", "18-64", "65+"]),
        (["0", "1", "2-5", ">5"], ["0", "1", "2-5", ">5"]),
        (["<1", "1", "20", "> 20", "≥3", "4+", "<0.5"], [0.5, 1, 20, 20.5, 3, 4, 0.45]),
        (["1", "2", ">2", "never"] * 5, ["1", "2", ">2", "never"] * 5),
        (["<25", ">=25"], ["<25", ">=25"]),
        (["Market 12", "Market 13"], ["Market 12", "Market 13"]),
        (["-1 day, 23:00:00", "-1 days +22:00:00", "-3:00", "-2 days"], hours(-1, -2, -3, -48)),
        (["1976 Jul", "1976 Aug"], [dt.datetime(1976, 7, 1), dt.datetime(1976, 8, 1)]),
        (["Nov 05", "Dec 05"], [dt.datetime(2005, 11, 1), dt.datetime(2005, 12, 1)]),
        (["2000-01", "2001-02"], [dt.datetime(2000, 1, 1), dt.datetime(2001, 1, 1)]),
        (["2012/13", "2013/2014"], [dt.datetime(2012, 1, 1), dt.datetime(2013, 1, 1)]),
        (["2000-01", "2000-02"], [dt.datetime(2000, 1, 1), dt.datetime(2000, 2, 1)]),
        ([" NA", "-", "", "#N/A", "GB"], ["NA", "-", None, None, "GB"]),
        (["1:30", "2:00:01.5 PM"], [dt.timedelta(minutes=90), dt.timedelta(hours=14, seconds=1.5)]),
        (["2 days 01:00:00", "1 day"], [dt.timedelta(days=2, hours=1), dt.timedelta(days=1)]),
        (["Jan-21", "2021 Q2", "2021-07"], [dt.datetime(2021, month, 1) for month in (1, 4, 7)]),
        (["2021-03-04T05:00+02:00"], [dt.datetime(2021, 3, 4, 3, tzinfo=dt.UTC)]),
    ],
)
def test_cells_are_read_as_they_are_meant(cells, expected):
    assert read(cells) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "about 3", "4"], r"'about 3' \(data row 3\), which is not a number"),
        (["4,1,,", "6,6,,"], "'4,1,,'.* not a number"),
        (["1.5", "2.25", "3,5"], "'3,5'"),
        (["$1", "$2", "€3"], "'€3'"),
        (["1", "2", "3", "4k"], "'4k'"),
        (["700", "1.5k", "2k", "30k"], "'700'.* not in the unit"),
        (["5%", "6%", "0.07"], "'0.07'.* not in the unit"),
        (["1", "2", "3", "4", "5", "3-4"], "'3-4'.* not a number"),
        (["Mar 05", "Mar 06", "Mar 07"], "a day without its year.* --dates month-year"),
        (["Jan-03", "Jan-31", "Feb-28", "Mar-28", "Apr-25", "May-23"], "without its year"),
        (["2021-W52", "2021-W53"], "'2021-W53'.* not a date"),
        (["2021-03-04 05:00Z", "2021-03-04 06:00"], "06:00'.* no time zone"),
        (["1,234", "5"], "--decimal point or --decimal comma"),
        (["03/04/2021", "05/06/2021"], "--dates day-first or --dates month-first"),
        (["13/04/2021", "14/04/2021", "04/15/2021"], "'04/15/2021'.* not a date"),
        (["2021-02-28", "2021-02-30"], "'2021-02-30'.* not a date"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)


def test_a_code_for_no_value_is_refused_in_a_text_file():
    with pytest.raises(ValueError, match=r"--missing -99\.99"):
        Sheet(pa.table({"c": ["-99.99", *"123456"]}), unit="line").typed("c")


def test_options_settle_what_is_ambiguous():
    assert read(["1,234"], decimal="comma") == read(["1.234"], decimal="point") == [1.234]
    assert read(["1,234"], decimal="point") == read(["1.234"], decimal="comma") == [1234]
    assert read(["03/04/2021"], dates="day-first") == [dt.datetime(2021, 4, 3)]
    assert read(["-99.99", "1", "gone", "2"], missing=["-99.99", "Gone"]) == [None, 1, None, 2]
    assert read(["Mar 05"], dates="month-year") == [dt.datetime(2005, 3, 1)]
    assert read(["2011-12"], dates="fiscal-years") == [dt.datetime(2011, 1, 1)]
    assert read(["1", "2", "3+"], categories="C") == ["1", "2", "3+"]


def test_other_columns_settle_the_decimal_mark():
    table = pa.table({"a": ["1.234", "2.000"], "b": ["0,5", "1,25"]})
    assert Sheet(table).floats("a").tolist() == [1234, 2000]
    with pytest.raises(ValueError, match="--decimal"):
        Sheet(table.select(["a"]), reading=Reading(separator=";")).floats("a")


@given(
    times=st.lists(st.datetimes(dt.datetime(1970, 1, 1), dt.datetime(2060, 1, 1)), max_size=5),
    spelling=st.sampled_from(
        ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%a, %B %d, %Y"]
    ),
    clock=st.sampled_from(["", " %H:%M", "T%H:%M:%S", " %I:%M:%S %p"]),
)
def test_dates_agree_with_strptime(times, spelling, clock):
    cells = [time.strftime(spelling + clock) for time in [*times, dt.datetime(2020, 1, 31)]]
    assert read(cells) == [dt.datetime.strptime(cell, spelling + clock) for cell in cells]


@given(
    cents=st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=5),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_grouped_numbers_round_trip(cents, marks):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    assert read(cells, missing=["none"]) == [cent / 100 for cent in cents]


@given(st.lists(st.text("0123456789.,-+/: e$%(x", max_size=11), min_size=1, max_size=4))
def test_any_cells_are_read_or_refused_by_name(cells):
    try:
        assert len(read(cells)) == len(cells)
    except ValueError as error:
        assert str(error).startswith("column 'c' has")


@given(st.lists(st.dates(dt.date(1900, 1, 1), dt.date(2100, 1, 1)), min_size=1, max_size=5))
def test_weeks_agree_with_the_iso_calendar(days):
    cells = ["{}-W{:02}-{}".format(*day.isocalendar()) for day in days]
    assert [time.date() for time in read(cells)] == days


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([[2021], [3.0]], dt.datetime(2021, 3, 1)),
        ([["2021"], ["March"], [4], [5]], dt.datetime(2021, 3, 4, 5)),
        ([[2021], [3], [4], [5], [6]], dt.datetime(2021, 3, 4, 5, 6)),
        ([["25/03/2021"], ["05:06"]], dt.datetime(2021, 3, 25, 5, 6)),
        ([[2021], ["Q2"]], dt.datetime(2021, 4, 1)),
    ],
)
def test_a_date_split_over_columns(parts, expected):
    names = list("abcde"[: len(parts)])
    assert Sheet(pa.table(parts, names)).typed("+".join(names)).to_pylist() == [expected]


def test_a_part_of_a_date_may_be_a_quarter_but_the_year_comes_first():
    sheet = Sheet(pa.table({"year": [2021], "Quarter": [3]}))
    assert sheet.typed("year+quarter").to_pylist() == [dt.datetime(2021, 7, 1)]
    with pytest.raises(ValueError, match="start with a four-digit year"):
        sheet.typed("quarter+year")
