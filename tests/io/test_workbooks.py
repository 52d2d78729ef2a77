import datetime as dt

import openpyxl
import pytest
import xlsxwriter

from covary.io.reading import WORKBOOKS, read_sheet
from covary.io.schema import Reading, Spelling


def saved(path, rows, edit=lambda book, page: None):
    with xlsxwriter.Workbook(path / "t.xlsx") as book:
        page = book.add_worksheet("Data")
        for i, row in enumerate(rows):
            page.write_row(i, 0, row)
        edit(book, page)
    return path / "t.xlsx"


def test_merged_cells_fill_their_rows_and_a_merged_title_stays_a_title(tmp_path):
    def merge(book, page):
        page.merge_range("A1:B1", "Yields")
        page.merge_range("A3:A5", "north")

    rows = [[], ["plot", "y"], [None, 1], [None, 2], [None, 3], ["south", 4]]
    table = read_sheet(saved(tmp_path, rows, merge)).table
    assert table.to_pydict() == {"plot": ["north"] * 3 + ["south"], "y": [1, 2, 3, 4]}


def test_a_header_merged_down_is_not_data(tmp_path):
    def merge(book, page):
        page.merge_range("A1:A2", "x")
        page.merge_range("B1:B2", "y")

    table = read_sheet(saved(tmp_path, [[], [], [1, 2], [3, 4]], merge)).table
    assert table.to_pydict() == {"x": [1, 3], "y": [2, 4]}


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    def hide(book, page):
        shown = book.add_worksheet()
        shown.write_column(0, 0, ["new", 1])
        shown.activate()
        page.hide()

    path = saved(tmp_path, [["old"], *[[i] for i in range(20)]], hide)
    assert read_sheet(path).names == ["new"]
    assert read_sheet(path, Reading(sheet="data")).names == ["old"]


def test_stored_numbers_are_never_read_as_text(tmp_path):
    path = saved(tmp_path, [["a"], [1.234], ["2,5"], ["n/a"], [5.678]])
    assert read_sheet(path).typed("a").to_pylist() == [1.234, 2.5, None, 5.678]
    with pytest.raises(ValueError, match=r"'1\.2k'.* not in the unit"):
        read_sheet(saved(tmp_path, [["a"], [850], [900], ["1.2k"]])).typed("a")


def test_percentages_are_known_by_their_format(tmp_path):
    def show(book, page):
        page.write_column("A2", [0.05, 0.25], book.add_format({"num_format": "0.0%"}))
        page.write_column("B2", [5, 25], book.add_format({"num_format": '0"%"'}))

    sheet = read_sheet(saved(tmp_path, [["a", "b"]], show))
    in_percent = sheet.like(dict.fromkeys("ab", Spelling("number", unit="%")))
    assert sheet.floats("a").tolist() == [0.05, 0.25]
    assert in_percent.floats("a").tolist() == in_percent.floats("b").tolist() == [5, 25]


def test_a_formula_needs_a_stored_value(tmp_path):
    rows = [["a", "b"], [1, "=A2*2"], [2, "=A3*2"]]
    with pytest.raises(ValueError, match=r"\(rows 2, 3 of.* a formula with no stored value"):
        read_sheet(saved(tmp_path, rows)).typed("b")
    assert read_sheet(saved(tmp_path, rows)).floats("a").tolist() == [1, 2]

    book = openpyxl.Workbook()
    for row in [["a", "b"], *[[1, 2]] * 300, [2, "=A302*2"]]:
        book.active.append(row)
    book.save(tmp_path / "late.xlsx")
    with pytest.raises(ValueError, match=r"row 302 .* a formula"):
        read_sheet(tmp_path / "late.xlsx").typed("b")

    def store(book, page):
        page.write_formula("B2", "=A2*2", None, 2)
        page.write_formula("B3", "=A3*2", None, 4)

    assert read_sheet(saved(tmp_path, rows, store)).floats("b").tolist() == [2, 4]


def test_a_folder_of_workbooks_whose_columns_differ_in_type(tmp_path):
    saved(tmp_path, [["a", "t"], [1.234, None]]).rename(tmp_path / "1.xlsx")
    saved(tmp_path, [["a", "t"], ["2,5", "2021-03-04"]])
    sheet = read_sheet(tmp_path)
    assert sheet.floats("a").tolist() == [1.234, 2.5]
    assert sheet.typed("t").to_pylist() == [None, dt.datetime(2021, 3, 4)]


@pytest.mark.parametrize("suffix", WORKBOOKS)
def test_each_ending_is_opened_as_a_workbook(suffix, tmp_path):
    (path := tmp_path / f"t{suffix}").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="not a workbook"):
        read_sheet(path)
