import pytest

from tinydiffusion.config.prompts import read_prompts
from tinydiffusion.errors import UsageError

PROMPTS = ("a cat, asleep", "l'été 猫")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "a cat, asleep\r\n\r\nl'été 猫\r\n"),
        ("p.csv", 'id,prompt\n1,"a cat, asleep"\n2,l\'été 猫\n'),
        ("p.CSV", "My prompts\n\nID;Prompt\n1;a cat, asleep\n;\n2;l'été 猫\n"),
        ("p.csv", 'prompt\na cat, asleep\n"l\'été 猫"\n'),
        ("p.tsv", "text\tseed\na cat, asleep\t1\nl'été 猫\t2\n"),
        ("p.jsonl", '{"Prompt": "a cat, asleep"}\n\n"l\'été 猫"\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.txt", b"\n\n", "no prompt"),
        ("p.txt", "été".encode("cp1252"), "UTF-8"),
        ("p.txt", b"x" * 2**21, "over 1 MB"),
        ("p.csv", b"a,b\n1,2\n", "`prompt` column"),
        ("p.csv", b"id,prompt\n1,a cat, asleep\n", "quotes"),
        ("p.jsonl", b'{"prompt": "a"}\n{oops\n', "line 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_file_names_its_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_prompts(tmp_path / name)
