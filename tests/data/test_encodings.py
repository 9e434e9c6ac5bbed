import logging

import pytest

from finetune.data.read.records import BLOCK
from finetune.data_args import DataArgs
from finetune.diffusion.entries import Entry
from finetune.diffusion.listing import list_media
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from tests.data.test_read import records
from tests.data.test_support import as_lists, chat, load, load_file, tokenizer, trained_texts, write

CZECH = "Dobrý večer, přátelé"
# charset-normalizer, with its defaults, misreads or turns away each of these in some encoding.
SHORT = ["Café", "¿Qué año? ¡Sí!", "£5", "São João ação\n", "Hyvää päivää\n" * 50, "Price: 5 €\n" * 50, "é"]


def csv_of(text, encoding):
    return f"prompt,completion\na,b\nc,{text.replace(',', '')}\n".encode(encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_western_text_comes_back(encoding):
    for text in SHORT:
        assert records(text.encode(encoding), ".txt", "data")[0].value == {"text": text}


@pytest.mark.parametrize(
    "text, encoding",
    [(CZECH, "cp1250"), ("Işık ağacı", "windows-1254"), ("こんにちは", "shift_jis"), ("船", "iso2022_jp")],
)
def test_the_setting_reads_a_code_page_and_spares_unicode(tmp_path, text, encoding):
    clean = load_file(tmp_path, csv_of(text, "utf-8"), "clean.csv")
    for saved_as in (encoding, "utf-8", "utf-16"):
        datasets = load_file(tmp_path, csv_of(text, saved_as), "a.csv", encoding=encoding)
        assert as_lists(datasets) == as_lists(clean)
        assert "Warning" not in datasets.summary()


def test_a_guess_shows_its_line_and_is_not_taken_from_the_cache_once_mended(tmp_path):
    summary = load_file(tmp_path, csv_of(CZECH, "cp1250"), "a.csv").summary()
    assert all(part in summary for part in ("line 3", "Warning", "`data.encoding`", "Dobrý veèer"))
    mended = load(tmp_path, instruct_data=str(tmp_path / "a.csv"), encoding="cp1250")
    assert "večer" in trained_texts(mended)[1]


@pytest.mark.parametrize(
    "text, encoding", [("Привет", "cp1251"), ("こんにちは", "shift_jis"), ("ať", "cp1250")]
)
def test_text_that_cannot_be_western_is_refused(tmp_path, text, encoding):
    with pytest.raises(UserError, match=r"(?s)data\.encoding.*line 3"):
        load_file(tmp_path, csv_of(text, encoding), "a.csv")


def test_one_bad_byte_costs_a_utf8_file_one_row_and_a_late_accent_is_seen(tmp_path):
    content = csv_of("caf\xe9", "cp1252") + "d,crêpe\n".encode()
    datasets = load_file(tmp_path, content, "a.csv", on_error="skip")
    assert as_lists(datasets) == as_lists(load_file(tmp_path, [chat("a", "b"), chat("d", "crêpe")]))
    late = ("prompt,completion\n" + f"a,{'b' * 1000}\n" * (BLOCK // 1000) + "c,café\n").encode("cp1252")
    assert records(late, ".csv")[-1].value["completion"] == "café"


@pytest.mark.parametrize("name", ["czech", "base64"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(UserError, match="data.encoding.*cp1250"):
        DataArgs(encoding=name)


def test_prompts_files(tmp_path, caplog):
    encoder = PromptEncoder(tokenizer(), "", [])
    path = write(tmp_path / "prompts.txt", f"Hello\n{CZECH}\n".encode("cp1250"))
    assert encoder.of_source(path, DataArgs(encoding="cp1250"))[1].text == CZECH
    with caplog.at_level(logging.WARNING):
        encoder.of_source(path, DataArgs())
    assert "`data.encoding`" in caplog.text and "veèer" in caplog.text
    with pytest.raises(UserError, match=r"line 1.*data\.encoding"):
        encoder.of_source(write(tmp_path / "prompts.txt", "Привет".encode("cp1251")), DataArgs())


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": CZECH, "b.txt": CZECH},
        {"images.txt": "a.png", "prompts.txt": CZECH},
        {"metadata.csv": f"file_name;caption\na.png;{CZECH}"},
    ],
)
def test_captions(tmp_path, files):
    for name, text in (files | {"a.png": "", "b.png": ""}).items():
        write(tmp_path / name, text.encode("cp1250"))
    assert list_media(Entry(str(tmp_path)), [], [], "cp1250")[0].caption == CZECH
    notices = []
    list_media(Entry(str(tmp_path)), [], notices)
    assert sum("`data.encoding`" in notice and "veèer" in notice for notice in notices) == 1
