import bz2
import datetime as dt
import gzip
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from covary.io.examples import Selection
from covary.io.files import Files
from covary.io.reading import read_sheet
from covary.io.schema import Reading

CLEAN = "size,coût,town\n1,2.5,Zürich\n3,-4,Oslo\n5,1206.25,Oslo\n"
VALUES = {"size": [1, 3, 5], "coût": [2.5, -4, 1206.25], "town": ["Zürich", "Oslo", "Oslo"]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1206", "1.206"),
    "thousands spaces": EUROPEAN.replace("1206", "1\xa0206"),
    "thousands commas": CLEAN.replace("1206.25", '"1,206.25"'),
    "currency": CLEAN.replace("2.5", "$2.50")
    .replace("-4", "-$4")
    .replace("1206.25", '"$1,206.25"'),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "mixed lines": CLEAN.replace("\n", "\r", 2),
    "names in other case": CLEAN.replace("size,coût", " SIZE , Coût"),
    "spaces": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("\n3", "\n\n,,\n  \n , ,\n3") + ",\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in the data": CLEAN.replace("\n", ",\n").replace("town,", "town"),
    "title": "Results, so far\n\n" + CLEAN,
    "padded title": "Results,,\n,,\n" + CLEAN,
    "export details": "# Exported: today\nAuthor:,me\n" + CLEAN,
    "group names": ",money,\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "totals": CLEAN + "9,1204.75,Total\n",
    "totals and a footnote": CLEAN + "9,1204.75,Total\n3,401.6,Average\nSource: a survey,,\n",
    "totals first": CLEAN.replace("town\n", "town\n9,1204.75,Grand total\n"),
    "subtotals": CLEAN.replace("\n5", "\n4,-1.5,Subtotal\n5") + "9,1204.75,Total\n",
    "spaces before quotes": CLEAN.replace(",Oslo", ', "Oslo"'),
    "aligned with spaces": "".join(f"  {line}\n" for line in CLEAN.replace(",", "   ").split("\n")),
    "saved by NumPy": "# " + CLEAN.replace(",", " "),
    "no last line end": CLEAN.rstrip(),
}


def values(path, **options):
    return read_sheet(path, Reading(**options)).typed_table(list(VALUES)).to_pydict()


def saved(tmp_path, content, name="data[1].csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(form, tmp_path):
    assert values(saved(tmp_path, FORMS[form])) == VALUES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_usual_encodings_need_no_option(encoding, tmp_path):
    assert values(saved(tmp_path, CLEAN.encode(encoding))) == VALUES


@pytest.mark.parametrize(("last", "rows"), [(",21", 6), ("Summe,21", 6), ("g,22", 7)])
def test_a_last_row_that_sums_the_others_is_not_data(last, rows, tmp_path):
    (tmp_path / "t.csv").write_text("k,v\na,1\nb,2\nc,3\nd,4\ne,5\nf,6\n" + last)
    assert len(read_sheet(tmp_path / "t.csv")) == rows


def test_one_chance_sum_among_other_numbers_is_data(tmp_path):
    (tmp_path / "t.csv").write_text("x,count\n1,1\n2,1\n3,1\n4,1\n5,1\n6,5")
    assert len(read_sheet(tmp_path / "t.csv")) == 6


def test_another_encoding_can_be_named(tmp_path):
    assert values(saved(tmp_path, CLEAN.encode("cp850")), encoding="cp850") == VALUES


@pytest.mark.parametrize(("suffix", "codec"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(suffix, codec, tmp_path):
    content = codec.compress(FORMS["tabs"].encode())
    assert values(saved(tmp_path, content, f"a.tsv.{suffix}")) == VALUES
    with pytest.raises(ValueError, match="cannot read"):
        values(saved(tmp_path, content[:-12], f"a.tsv.{suffix}"))


def test_a_zipped_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
    assert values(tmp_path / "a.zip") == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("\n3,-4", "\n \n\n3,high"), r"'coût' has 'high' \(line 5 of data"),
        (CLEAN.replace("-4", "inf"), "infinite"),
        (CLEAN.replace("-4,", ""), "line 3 has 2 cells .* --skip-rows 3"),
        (CLEAN + "\nSecond table\n" + CLEAN, "line 6 has 1 cell"),
        (CLEAN.replace("town\n", "town\nm²,EUR,\n"), r"'m²' \(line 2 .*--skip-rows"),
        (CLEAN.replace("town", "size"), "call the one that you mean 'size#1' or 'size#2'"),
        (CLEAN.replace("size", "sizes"), "no column 'size'; the nearest are 'sizes'"),
        ("1.5,2.5\n3.5,4\n", "put a name above each column"),
        (CLEAN.replace("Zürich", '"Zürich'), "line 2 opens a quote"),
        (CLEAN.replace("2.5", '"2.5'), "line 2 opens a quote"),
        (CLEAN.replace("Oslo", '"Oslo'), "line 3 opens a quote"),
        (CLEAN.replace("-4", '"').replace("1206.25", '"'), "line 3 opens a quote"),
        ("a,b\n", "no rows of data"),
        ("", "empty"),
    ],
)
def test_what_cannot_be_read_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        values(saved(tmp_path, text))


def test_skipped_rows_settle_units_and_stacked_tables(tmp_path):
    text = CLEAN.replace("town\n", "town\nm²,EUR,\n").replace("\n5", "\nPart 2\nsize,coût,town\n5")
    assert values(saved(tmp_path, text), skip_rows="2,5-6") == VALUES


def test_a_folder_is_joined_and_an_odd_file_in_it_is_named(tmp_path):
    saved(tmp_path, CLEAN, "1.csv")
    saved(tmp_path, "Town,size,coût\nRome,7,8\n", "2.csv")
    assert values(tmp_path)["size"] == [1, 3, 5, 7]
    saved(tmp_path, CLEAN.replace("-4", "x"), "3.csv")
    with pytest.raises(ValueError, match=r"line 3 of 3\.csv"):
        values(tmp_path)
    saved(tmp_path, "a,c\n8,7\n", "3.csv")
    with pytest.raises(ValueError, match=r"3\.csv does not have the columns"):
        values(tmp_path)


def test_a_workbook_with_notes_a_title_an_offset_and_numbers_as_text(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.XLSX", {"default_date_format": "d/m/yy"}) as book:
        book.add_worksheet("Notes").write(0, 0, "Read me")
        page = book.add_worksheet("Data")
        page.write(0, 1, "Results")
        page.write_row(2, 1, [*VALUES, "when"])
        page.write_row(3, 1, [1, 2.5, "Zürich", dt.date(2021, 4, 3)])
        page.write_row(5, 1, [3, "-4", "Oslo", dt.datetime(2021, 4, 5, 6)])
        page.write_row(6, 1, [5, "1,206.25", " Oslo"])
    assert values(tmp_path / "a.XLSX") == VALUES
    sheet = read_sheet(tmp_path / "a.XLSX")
    when = [dt.datetime(2021, 4, 3), dt.datetime(2021, 4, 5, 6), None]
    assert (sheet.typed("when").to_pylist(), len(sheet.names)) == (when, 4)
    assert "'Data'" in sheet.notes[0]
    with pytest.raises(ValueError, match="no sheet 'Other'"):
        values(tmp_path / "a.XLSX", sheet="Other")
    with pytest.raises(ValueError, match="not a workbook"):
        values(saved(tmp_path, CLEAN, "b.xlsx"))


@pytest.mark.parametrize("last", ["7,8", "7,n/a", '7,"1,208.5"', " ", "7,high"])
def test_a_large_file_reads_the_same_by_the_quick_route(last, tmp_path):
    path = saved(tmp_path, "a,b\n" + "1000001,2.500001\n" * 70_000 + last + "\n")

    def tail(keep_text):
        try:
            return read_sheet(path, keep_text=keep_text).typed("b")[-2:].to_pylist()
        except ValueError as error:
            return str(error)

    assert tail(False) == tail(True)
    assert "high" not in last or "line 70002" in tail(False)


@pytest.mark.parametrize("rows", [12, 60_000])
def test_quoted_line_breaks_are_kept_and_an_unclosed_quote_is_not(rows, tmp_path):
    notes = ["a; b\nc; d", "x, y, z\n1, 2, 3", 'say "hi", twice'] * (rows // 3)
    pd.DataFrame({"i": range(rows), "note": notes}).to_csv(tmp_path / "t.csv", index=False)
    assert read_sheet(tmp_path / "t.csv").raw("note").to_pylist() == notes
    path = saved(tmp_path, "i,note\n" + "1,a short remark here\n" * rows + '2,"open\n3,shut\n')
    with pytest.raises(ValueError, match=f"line {rows + 2} opens a quote"):
        read_sheet(path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_into_a_file(encoding, tmp_path):
    path = saved(tmp_path, ("a,b\n" + "1,Oslo\n" * 200_000 + "2,Málaga\n").encode(encoding))
    assert read_sheet(path).raw("b")[-1].as_py() == "Málaga"


@pytest.mark.parametrize(
    "cells", [["12 kg", "3 kg"], ["12 345", "6 789"], ["4 May 2021", "5 May 2021"]]
)
def test_spaces_within_one_column_part_nothing(cells, tmp_path):
    assert read_sheet(saved(tmp_path, "\n".join(["my name", *cells * 3]))).names == ["my name"]


def test_a_file_without_a_header(tmp_path):
    sheet = read_sheet(saved(tmp_path, "A title\n1.5,\n3.5,4\n5,6\n"), Reading(no_header=True))
    assert sheet.typed_table(sheet.names).to_pydict() == {"c1": [1.5, 3.5, 5], "c2": [None, 4, 6]}


def test_a_brand_named_total_is_data(tmp_path):
    text = "brand,price\nBP,3\nEsso,4\nTotal,7\nBP,5\nTotal,4\nEsso,6\nTotal,5\n"
    assert len(read_sheet(saved(tmp_path, text))) == 7


def test_empty_part_files_are_passed_over(tmp_path):
    saved(tmp_path, "", "0.csv")
    saved(tmp_path, gzip.compress(b""), "1.csv.gz")
    saved(tmp_path, "size,coût,town\n", "2.csv")
    pq.write_table(pa.table({}), tmp_path / "3.parquet")
    saved(tmp_path, CLEAN, "4.csv")
    assert values(tmp_path) == VALUES
    assert sum(map(len, Files(tmp_path, Reading()))) == 3


def test_a_delta_lake_table_is_refused(tmp_path):
    pq.write_table(pa.table(VALUES), tmp_path / "part-0.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match=r"Delta Lake.* deleted rows"):
        values(tmp_path)


def whole_and_streamed(path):
    return [read_sheet(path), *Files(path, Reading())]


@pytest.mark.parametrize("name", ["__index_level_0__", "__null_dask_index__"])
def test_an_unnamed_index_is_not_an_input(name, tmp_path):
    pq.write_table(pa.table({"x": [1, 2], "y": [3, 4], name: [7, 7]}), tmp_path / "t.parquet")
    assert Selection.of(read_sheet(tmp_path / "t.parquet"), ["y"]).inputs == ["x"]


def test_parquet_with_old_times_and_string_views(tmp_path):
    times = [dt.datetime(9999, 12, 31), dt.datetime(1500, 1, 1)]
    table = pa.table({"t": times, "s": pa.array(["a", "b"], pa.string_view()), "y": [None, 1]})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    for sheet in whole_and_streamed(tmp_path / "t.parquet"):
        assert sheet.typed("t").to_pylist() == times
        assert Selection.of(sheet, ["y"]).read(sheet).X["s"].to_pylist() == ["b"]


def test_a_damaged_parquet_page_is_found(tmp_path):
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    pq.write_table(pa.table({"s": ["intact"]}), path := tmp_path / "t.parquet", **options)
    path.write_bytes(path.read_bytes().replace(b"intact", b"broken"))
    with pytest.raises(ValueError, match="CRC"):
        read_sheet(path)
