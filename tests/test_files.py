import bz2
import functools
import gzip
import http.server
import lzma
import re
import threading

import pyarrow
import pytest
from pyarrow import parquet

import ssd_jax
from ssd_jax.config.sections import DataConfig, check_config
from ssd_jax.data import files, text_files
from ssd_jax.data.sources import read_documents

DOCUMENTS = ["Café, near the river.", 'A "cheap" pub; £20', "plain"]
CSV = 'mr,ref\nx,"Café, near the river."\ny,"A ""cheap"" pub; £20"\nz,plain\n'
JSONL = '{"ref": "Café, near the river."}\n{"ref": "A \\"cheap\\" pub; £20"}\n{"ref": "plain"}\n'
CLEAN = {
    "a.csv": CSV,
    "semicolons.csv": CSV.replace("mr,", "mr;")
    .replace("x,", "x;")
    .replace("y,", "y;")
    .replace("z,", "z;"),
    "padded.csv": re.sub(r"(?m)^(\w+),", r"\1, ", CSV),
    "one_column.CSV": 'ref\n"Café, near the river."\n"A ""cheap"" pub; £20"\nplain\n',
    "a.tsv": 'mr\tref\nx\tCafé, near the river.\ny\tA "cheap" pub; £20\nz\tplain\n',
    "a.jsonl": JSONL,
    "a.txt": "\n".join(DOCUMENTS) + "\n",
}
AS_SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "header case": lambda text: text.replace("ref", "Ref "),
    "no last newline": str.rstrip,
}


def read(path, **settings):
    return read_documents(DataConfig(path=str(path), column="ref", **settings))


@pytest.mark.parametrize("habit", AS_SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(tmp_path, name, habit):
    (tmp_path / name).write_bytes(AS_SAVED[habit](CLEAN[name]).encode())
    assert read(tmp_path / name) == DOCUMENTS


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "XZ": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("ending", COMPRESSORS)
@pytest.mark.parametrize("name", CLEAN)
def test_compressed_files_of_several_streams(tmp_path, name, ending):
    content = ("\ufeff" + CLEAN[name]).replace("\n", "\r\n").encode()
    streams = map(COMPRESSORS[ending], [content[:20], content[20:]])
    (tmp_path / f"{name}.{ending}").write_bytes(b"".join(streams))
    assert read(tmp_path) == DOCUMENTS


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_a_compressed_file_that_is_cut_short_or_is_not_compressed(tmp_path, ending):
    content = "".join(f"line {n}\n" for n in range(30_000)).encode()
    for damaged in (COMPRESSORS[ending](content)[:-50], content):
        (tmp_path / f"a.txt.{ending}").write_bytes(damaged)
        with pytest.raises(ssd_jax.InputError, match=f"a.txt.{ending} is not a whole"):
            read(tmp_path)


def test_a_zstandard_file_with_a_long_window_is_not_called_damaged(tmp_path):
    (tmp_path / "a.txt.zst").write_bytes(bytes.fromhex("28b52ffd 00 a8 110000") + b"a\n")
    with pytest.raises(ssd_jax.InputError, match="zstd -d --long=31"):
        read(tmp_path)


def test_parquet_files(tmp_path, caplog):
    table = pyarrow.table({"id": range(4), "Ref": [*DOCUMENTS, None]})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert read(tmp_path) == DOCUMENTS and "skipped 1 rows" in caplog.text
    with pytest.raises(ssd_jax.InputError, match="row 1: 'id' must be a string, not 0"):
        list(files.read_records(tmp_path / "a.parquet", ["id"]))


@pytest.mark.parametrize("unit, content", [("line", "abcdefghi"), ("file", "abc\n" * 3)])
def test_a_text_that_is_too_long_is_refused(tmp_path, monkeypatch, unit, content):
    monkeypatch.setattr(text_files, "MAX_CHARACTERS", 8)
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(ssd_jax.InputError, match="a.txt has a line or a text of over 8"):
        read(tmp_path, text_unit=unit)


def test_a_continuation_in_a_table_keeps_its_space(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,text\nThe, pub is fine.\n")
    (record,) = files.read_records(tmp_path / "a.csv", ["text"])
    assert record.other_fields["prompt"] + record.text == "The pub is fine."


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b" \n\n", "is empty"),
        ("a.csv", b"mr,ref\n", "no text in the column 'ref'"),
        ("a.csv", b",,\n", "no column 'ref'"),
        ("a.csv", b"mr,body\nx,y\n", "no column 'ref'. It has: 'mr', 'body'"),
        ("a.csv", b"ref,ref\nx,y\n", "more than one column"),
        ("a.csv", b"ref\nfine\none, two\n", "line 3 has 2 cells"),
        ("a.csv", b'mr,ref\nx,"open\ny,z\n', "line 2 has a stray or unclosed"),
        ("a.csv", CSV.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"ref": "x"}\n{"ref": \n', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "x"}', "line 1 has no column 'ref'. It has: 'body'"),
        ("a.jsonl", b'{"ref": null}', "must be a string, not null"),
        ("a.jsonl", b'["x", "y"]', "must be an object"),
        ("a.xlsx", b"PK", ".xlsx files can't be read"),
        ("a.tar.gz", b"", ".tar files can't be read"),
        ("a.txt", b"fine\n" * 5000 + b"\xe9\n", "line 5001: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"cut short", mtime=0)[:-6], "not a whole .gz file"),
        ("a.txt.gz", b"never zipped", "not a whole .gz file"),
        ("a.parquet.zst", b"", ".parquet.zst files can't be read"),
        ("a.parquet", b"PAR1", "as Parquet"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ssd_jax.InputError, match=message) as error:
        read(tmp_path / name)
    assert name in str(error.value)


def test_missing_data(tmp_path):
    with pytest.raises(ssd_jax.InputError, match="No file, folder or glob matches"):
        read(tmp_path / "absent.csv")
    with pytest.raises(ssd_jax.InputError, match="has no file that ends in"):
        read(tmp_path)
    with pytest.raises(ssd_jax.InputError, match="data.path"):
        read_documents(DataConfig())


def test_too_much_data_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", 3)
    (tmp_path / "a.txt").write_bytes(b"\xff" * 4)
    with pytest.raises(ssd_jax.InputError, match="the limit is"):
        read(tmp_path)


def test_rows_with_no_text_are_counted(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("mr,ref\nx,\ny,kept\n")
    assert read(tmp_path / "a.csv") == ["kept"]
    assert "skipped 1 rows" in caplog.text


@pytest.mark.parametrize(
    "unit, documents",
    [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n \nc"])],
)
def test_text_units(tmp_path, unit, documents):
    (tmp_path / "a.txt").write_bytes(b"a\r\nb\r\n \r\nc\r\n")
    assert read(tmp_path / "a.txt", text_unit=unit) == documents


def test_folders_and_globs(tmp_path, caplog):
    for name in ("b[1].txt", "a.txt", "deep/c.txt", ".hidden/d.txt", "photo.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == read(tmp_path / "**/*.txt") == ["a.txt", "b[1].txt", "deep/c.txt"]
    assert "photo.png" in caplog.text
    assert read(tmp_path / "*.txt") == ["a.txt", "b[1].txt"]
    assert read(tmp_path / "b[1].txt") == ["b[1].txt"]


class Handler(http.server.BaseHTTPRequestHandler):
    def __init__(self, requests, *arguments):
        self.requests = requests
        super().__init__(*arguments)

    def do_GET(self):
        self.requests.append(self.path)
        body = CSV.encode()
        self.send_response(404 if "absent" in self.path else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:-8] if "short" in self.path else body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, requests)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def e2e_documents(**data):
    config = ssd_jax.load_config("e2e")
    config.data.update(data)
    return read_documents(check_config(config.to_dict()).data)


def test_e2e_downloads_once_and_only_without_a_path(server, tmp_path):
    address, requests = server
    url = f"{address}/trainset.csv"
    (tmp_path / "mine.csv").write_text("ref\nmine\n")
    assert e2e_documents(url=url, path=str(tmp_path / "mine.csv")) == ["mine"]
    assert not requests
    assert e2e_documents(url=url) == e2e_documents(url=url) == DOCUMENTS
    assert requests == ["/trainset.csv"]


@pytest.mark.parametrize("name", ["absent.csv", "short.csv"])
def test_a_failed_download_leaves_nothing(server, tmp_path, name):
    with pytest.raises(ssd_jax.InputError, match="Can't download .* set --config.data.path"):
        e2e_documents(url=f"{server[0]}/{name}")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
