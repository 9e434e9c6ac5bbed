import io

import pytest

from finetune.args import DataArgs
from finetune.data.read.records import BLOCK, SAMPLE_BYTES, UTF8, find_encoding
from finetune.diffusion.data import Entry, list_media
from finetune.errors import UserError
from finetune.inference.prompts import PromptEncoder
from tests.data.test_read import records
from tests.data.test_support import as_lists, chat, load, load_file, tokenizer, trained_texts, write

CZECH = "Dobrý večer, přátelé"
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


@pytest.mark.parametrize(
    "text, encodings",
    [
        ("Gdzie jest moja przesyłka? Proszę o zwrot pieniędzy.", ["cp1250", "iso8859-2"]),
        ("Kartım dün bloke oldu ve giriş yapamıyorum.", ["cp1254"]),
        ("Где моя посылка? Прошу вернуть деньги.", ["cp1251", "koi8-r", "cp866", "mac-cyrillic"]),
        ("Die Größe passt nicht und ich möchte mein Geld zurück.", ["cp1252", "mac-roman"]),
        ("Ma carte a été bloquée à la caisse.", ["cp1252", "mac-roman"]),
        ("It’s “½ price” – I paid £5…", ["cp1252"]),
        ("荷物はどこですか。返金をお願いします。", ["cp932", "euc-jp", "utf-16-le"]),
        ("我的包裹在哪里？请给我退款。", ["gbk"]),
    ],
)
def test_a_code_page_is_found_without_a_setting(text, encodings):
    for encoding in encodings:
        assert records(csv_of(text, encoding), ".csv")[1].value["completion"] == text, encoding


def test_a_detected_code_page_that_gives_control_characters_is_refused(tmp_path):
    text = "Proszę o zwrot pieniędzy za zamówienie źle działa"
    rows = [f"{text} {n};płatność\nMoja karta {n} się zgubiła, śpieszę się;karta\n" for n in range(20)]
    content = "".join(["prompt;completion\n", *rows]).encode("cp852")
    with pytest.raises(UserError, match=r"(?s)data\.encoding.*control characters"):
        load_file(tmp_path, content, "a.csv", on_error="skip")
    assert trained_texts(load_file(tmp_path, content, "a.csv", encoding="cp852"))[0].startswith("płatność")


def test_the_summary_shows_a_line_and_the_setting_overrides_what_was_found(tmp_path):
    summary = load_file(tmp_path, csv_of(CZECH, "cp1250"), "a.csv").summary()
    assert all(part in summary for part in ("line 3", "`data.encoding: cp1250`", "Dobrý večer"))
    overridden = load(tmp_path, instruct_data=str(tmp_path / "a.csv"), encoding="cp1252")
    assert "veèer" in trained_texts(overridden)[1]


@pytest.mark.parametrize("text", ['<meta charset="koi8-r"> é', "~{<:Ky2;S{#,NpJ)l6HK!#~}", "GIF89a é"])
def test_utf8_stays_utf8_whatever_it_says(text):
    assert find_encoding(io.BytesIO(text.encode())) == UTF8


def test_the_setting_spares_a_utf8_file_whose_sample_ends_within_a_character():
    for indent in range(3):
        content = (" " * indent + "船" * SAMPLE_BYTES).encode()
        assert find_encoding(io.BytesIO(content), "cp1250") == UTF8


@pytest.mark.parametrize("text", ["It’s fine", "Привет мир", "こんにちは"])
def test_a_stray_byte_in_utf8_is_refused_with_its_line(tmp_path, text):
    padding = f"a,{'b' * SAMPLE_BYTES}\n".encode()
    for gap in (b"", padding):
        content = csv_of("caf\xe9", "cp1252") + gap + f"d,{text}\n".encode()
        rows = records(content, ".csv")
        assert (rows[1].value["completion"], rows[-1].value["completion"]) == ("caf\udce9", text)
    with pytest.raises(UserError, match=r"(?s)data\.encoding.*line 3"):
        load_file(tmp_path, csv_of("caf\xe9", "cp1252") + f"d,{text}\n".encode(), "a.csv")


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


def test_prompts_files(tmp_path):
    encoder = PromptEncoder(tokenizer(), "", [])
    path = write(tmp_path / "prompts.txt", f"Hello\n{CZECH}\n".encode("cp1250"))
    assert encoder.of_source(path, DataArgs())[1].text == CZECH
    assert "veèer" in encoder.of_source(path, DataArgs(encoding="cp1252"))[1].text
    with pytest.raises(UserError, match=r"line 1.*data\.encoding"):
        encoder.of_source(write(tmp_path / "prompts.txt", b"caf\xe9\n" + CZECH.encode()), DataArgs())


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
    notices = []
    assert list_media(Entry(str(tmp_path)), [], notices)[0].caption == CZECH
    assert sum("`data.encoding: cp1250`" in notice and "večer" in notice for notice in notices) == 1
    assert "veèer" in list_media(Entry(str(tmp_path)), [], [], "cp1252")[0].caption


def test_data_version_1_still_reads_utf8_with_a_stray_byte_as_utf8(tmp_path):
    content = csv_of(CZECH, "utf-8") + b"d,caf\xe9\n"
    datasets = load_file(tmp_path, content, "a.csv", version=1, on_error="skip")
    assert as_lists(datasets) == as_lists(load_file(tmp_path, csv_of(CZECH, "utf-8"), "clean.csv"))
