import io
import random
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from finetune.args import DataArgs
from finetune.data.read import workbooks
from finetune.data.read.records import FileError
from finetune.data.types import RowError
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from tests.data.test_read import PAIRS, ROWS, records
from tests.data.test_support import as_lists, load, load_file, tokenizer, trained_texts, write
from tests.test_utils import REPO

openpyxl = pytest.importorskip("openpyxl")

HEADER = ("Question ", "ANSWER")
# The numbers are as LibreOffice shows them.
CELLS = [
    ("007", "General", "007"),
    (7, "000", "007"),
    (1.0, "General", "1"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012, "General", "123456789012"),
    (1.5, "0.00", "1.50"),
    (2.5, "0", "3"),
    (0.155, "0.0%", "15.5%"),
    (-1200, '"$"#,##0', "-$1,200"),
    (-1200.5, "#,##0.00_);[Red](#,##0.00)", "(1,200.50)"),
    (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
    (12345678, "00000\\-0000", "01234-5678"),
    (12345, "0.00E+00", "1.23E+04"),
    (-0.004, "0.00", "0.00"),
    (True, "General", "TRUE"),
    (date(2024, 3, 1), "dd/mm/yyyy", "2024-03-01"),
    (datetime(2024, 3, 1, 9, 30), "m/d/yy h:mm", "2024-03-01T09:30:00"),
    (time(9, 30), "h:mm", "09:30:00"),
    (timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
    (" two  spaces_x000D_\nand a line", "General", " two  spaces\nand a line"),
]


def saved(book):
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def book_of(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def book_of_cells():
    """`tests/data/cells.xls` is this book, converted by LibreOffice."""
    book = book_of(
        Cells=[("system", "prompt", "completion"), *(("Be brief.", "?", cell[0]) for cell in CELLS)]
    )
    for number, (_, number_format, _) in enumerate(CELLS, 2):
        book["Cells"].cell(number, 3).number_format = number_format
    book["Cells"].merge_cells(f"A2:A{len(CELLS) + 1}")
    return book


def ods_of(rows):
    spaces = " ".join(
        f'xmlns:{name}="{getattr(workbooks, name.upper())[1:-1]}"' for name in ("office", "table", "text")
    )
    file = io.BytesIO()
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        sheet = f'<table:table table:name="One">{rows}</table:table>'
        archive.writestr(
            "content.xml", f"<office:document-content {spaces}>{sheet}</office:document-content>"
        )
    return file.getvalue()


def ods_cell(text, attributes=""):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def ods_row(*cells, repeats=1):
    edge = '<table:table-cell table:number-columns-repeated="16000"/>'
    return f'<table:table-row table:number-rows-repeated="{repeats}">{"".join(cells)}{edge}</table:table-row>'


def test_a_sheet_as_people_lay_it_out_gives_the_clean_files_tokens(tmp_path):
    rows = [
        ("Our questions",),
        (),
        (None, *HEADER),
        (None, *PAIRS[0], None, "ask Monday"),
        (),
        (None, *HEADER),
    ]
    content = saved(book_of(FAQ=[*rows, *((None, *pair) for pair in PAIRS[1:])]))
    datasets = load_file(tmp_path, content, "misnamed.csv")
    assert as_lists(datasets) == as_lists(load_file(tmp_path, ROWS))
    assert datasets.train[0].rows["line"].tolist() == [4, 7, 8]
    assert "without a header" in datasets.summary()


def test_a_sheet_of_unknown_names_is_read_under_its_first_row(tmp_path):
    content = saved(book_of(FAQ=[("Unsere Fragen",), ("Frage", "Antwort"), *PAIRS]))
    with pytest.raises(UserError, match="(?s)  Frage .*  Antwort .*data.columns"):
        load_file(tmp_path, content, "a.xlsx")


def test_excel_s_cells_are_read_as_they_are_shown():
    expected = [{"system": "Be brief.", "prompt": "?", "completion": text} for _, _, text in CELLS]
    for content in (saved(book_of_cells()), (REPO / "tests/data/cells.xls").read_bytes()):
        assert [record.value for record in records(content)] == expected


def test_opendocument_s_cells_are_read_as_they_are_shown():
    comment = "<office:annotation><text:p>Check this</text:p></office:annotation>"
    spaced = ods_cell('a<text:s text:c="2"/><text:span>b</text:span></text:p><text:p>c')
    content = ods_of(
        ods_row(ods_cell("prompt"), ods_cell("completion"))
        + ods_row(repeats=3)
        + ods_row(ods_cell("Code?", 'table:number-rows-spanned="2"'), ods_cell("007", 'office:value="7"'))
        + ods_row("<table:covered-table-cell/>", spaced.replace("<text:p>a", f"{comment}<text:p>a"))
        + ods_row(
            ods_cell("1.3.24", 'office:value-type="date" office:date-value="2024-03-01"'), ods_cell("x")
        )
        + ods_row(ods_cell("1.0", 'office:value="1.0" table:number-columns-repeated="2"'), repeats=2)
        + ods_row(repeats=1_000_000)
    )
    assert [(record.line, *record.value.values()) for record in records(content)] == [
        (5, "Code?", "007"),
        (6, "Code?", "a  b\nc"),
        (7, "2024-03-01", "x"),
        (8, "1", "1"),
        (9, "1", "1"),
    ]


def test_a_cell_with_no_text_to_train_is_refused_only_in_a_column_that_is_used():
    rows = [("prompt", "input", "score"), ("a", "#N/A"), ("a", "=1+1"), ("a", 0.5), ("a", "b", "#DIV/0!")]
    book = book_of(One=rows)
    book["One"]["B4"].number_format = "# ?/?"
    *bad, good = [record.value for record in records(saved(book))]
    for error, cause in zip(bad, ("shows an error", "no stored result", "number format"), strict=True):
        assert isinstance(error, RowError) and cause in error.cause
    assert good["input"] == "b"


def test_one_of_several_sheets_must_be_chosen(tmp_path):
    path = write(tmp_path / "a.xlsx", saved(book_of(Train=[HEADER, ("a", "b")], Test=[HEADER, ("c", "d")])))
    with pytest.raises(UserError, match="sheets: `Train`, `Test`. Choose one with `data.sheet`"):
        load(tmp_path, instruct_data=path, on_error="skip")
    with pytest.raises(UserError, match="Did you mean `Train`"):
        load(tmp_path, instruct_data=path, sheet="Trian")
    for sheet, answer in (("Train", "b"), ("test", "d")):  # the second must not come from the cache
        assert trained_texts(load(tmp_path, instruct_data=path, sheet=sheet)) == [f"{answer}<|im_end|>"]
    assert PromptEncoder(tokenizer(), "", []).of_source(path, DataArgs(sheet="Test"))[0].text == "c"
    assert "`data.sheet` has no effect" in load_file(tmp_path, ROWS, sheet="Train").summary()


def test_a_folder_s_workbook_is_not_read_beside_its_export(tmp_path):
    folder = tmp_path / "data"
    write(folder / "faq.xlsx", saved(book_of(One=[HEADER, *PAIRS])))
    write(folder / "~$faq.xlsx", "Excel's lock")
    assert len(trained_texts(load(tmp_path, instruct_data=str(folder)))) == len(PAIRS)
    write(folder / "faq.jsonl", ROWS)
    datasets = load(tmp_path, instruct_data=str(folder))
    assert len(trained_texts(datasets)) == len(PAIRS) and "not read: faq.xlsx" in datasets.summary()


def test_a_damaged_or_oversized_workbook_is_refused(monkeypatch):
    rng = random.Random(0)
    excel = saved(book_of(One=[HEADER, *PAIRS]))
    for whole in (excel, ods_of(ods_row(ods_cell("text"))), (REPO / "tests/data/cells.xls").read_bytes()):
        for _ in range(5):
            assert isinstance(records(whole[: rng.randrange(8, len(whole) // 2)])[-1].value, FileError)
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 1000)
    assert "unpacks to more" in records(excel)[0].value.cause


# It counts the processor's time, which a busy machine does not stretch, and the memory beyond the imports.
READ_UNDER_CAPS = """
import json, resource, signal, sys
import openpyxl, psutil
import finetune.data.read.workbooks
from finetune.data.read.sources import ReadOptions, read_rows

limit = psutil.Process().memory_info().vms + 500 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in sys.argv[1:]:
    signal.setitimer(signal.ITIMER_PROF, 2)  # its signal ends the process
    with open(path, "rb") as file:
        *_, last = read_rows(file, "", ReadOptions())
    print(json.dumps(getattr(last.value, "cause", last.value)), flush=True)
"""
MEGABYTE = "x" * 10**6
SHARED_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"


def xlsx_of(rows, strings=()):
    """With a header. `rows` and `strings` are pieces of XML, so that no large one is ever in memory."""
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    header = f"<row>{xlsx_cell('prompt')}{xlsx_cell('completion')}</row>"
    with ZipFile(io.BytesIO(saved(openpyxl.Workbook()))) as empty:
        parts = {name: [empty.read(name).decode()] for name in empty.namelist()}
    sheet = [f"<worksheet {space}><sheetData>", header, *rows, "</sheetData></worksheet>"]
    parts["xl/worksheets/sheet1.xml"] = sheet
    parts["xl/sharedStrings.xml"] = [f"<sst {space}>", *strings, "</sst>"]
    shared = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_TYPE}"/></Types>'
    parts["[Content_Types].xml"] = [parts["[Content_Types].xml"][0].replace("</Types>", shared)]
    file = io.BytesIO()
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, pieces in parts.items():
            with archive.open(name, "w") as part:
                part.writelines(piece.encode() for piece in pieces)
    return file.getvalue()


def xlsx_cell(text):
    return f'<c t="inlineStr"><is><t>{text}</t></is></c>'


def costly_workbooks():
    """Each is small on disk. With it comes the last thing that reading it gives, or a part of that."""
    header = ods_row(ods_cell("prompt"), ods_cell("completion"))
    spaces = '<text:s text:c="7000000"/>'
    across = 'table:number-columns-repeated="16000"'
    for name, row, cause in [
        ("spaces in a cell", ods_row(ods_cell(f"a{spaces * 1000}")), "too large"),
        ("spaces across", ods_row(ods_cell(f"a{spaces}", across)), "repeats"),
        ("spaces down", ods_row(ods_cell(f"a{spaces}"), repeats=1_000_000), "repeats"),
        ("spaces in many rows", ods_row(ods_cell(f"a{spaces}")) * 1000, "repeats"),
        ("a filled sheet", ods_row(ods_cell("a", across), repeats=1_000_000), "repeats"),
        ("rows down", ods_row(ods_cell("a"), repeats=2_000_000), "1,048,576 rows"),
        ("a large cell", ods_row(ods_cell(MEGABYTE * 20)), "too large"),
    ]:
        yield f"{name}.ods", ods_of(header + row), cause

    inline = ['<row><c t="inlineStr"><is><t>', *[MEGABYTE] * 200, "</t></is></c></row>"]
    yield "a large cell.xlsx", xlsx_of(inline), "too large"
    shared = '<c t="s"><v>0</v></c>'
    pieces = ["<si>", *[f"<r><t>{MEGABYTE}</t></r>"] * 200, "</si>"]
    yield "a large shared text.xlsx", xlsx_of([f"<row>{shared}</row>"], pieces), "too large"
    wide = xlsx_of([f"<row>{shared * 16000}</row>"], [f"<si><t>{MEGABYTE} </t></si>"])
    yield "a shared text across.xlsx", wide, "too large"
    yield "a late row.xlsx", xlsx_of([f'<row r="2000000000">{xlsx_cell("a")}</row>']), "1,048,576 rows"
    styled = [f'<row>{xlsx_cell("a")}{xlsx_cell(n)}<c r="XFD{n}" s="0"/></row>' for n in range(2, 2001)]
    yield "a styled last column.xlsx", xlsx_of(styled), '{"prompt": "a", "completion": "2000"}'


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_a_costly_workbook_takes_under_two_seconds_and_500_mb(tmp_path):
    wanted = {write(tmp_path / name, content): last for name, content, last in costly_workbooks()}
    command = [sys.executable, "-c", READ_UNDER_CAPS, *wanted]
    reading = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    found = dict(zip(wanted, reading.stdout.splitlines(), strict=False))
    for path, last in wanted.items():
        assert last in found.get(path, f"no result: {reading.stderr}"), path
