import warnings

import numpy as np
import pytest

from trajkit import log_performance
from trajkit.performance import read_log
from trajkit.testing import make_trajectory_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLAIN = "Step,Return,Phase\n1000,0.5,é\n2000,,b\n3000,-1234.25,c\n"
EXPECTED = {"Step": [1000, 2000, 3000], "Return": [0.5, np.nan, -1234.25], "Phase": list("ébc")}
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "plain": PLAIN,
    "BOM and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "dowel on Windows": PLAIN.replace("\n", "\r\r\n"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": PLAIN.replace("0.5", '"0,5"').replace("-1234.25", '"-1234,25"'),
    "thousands points": GERMAN.replace("000", ".000").replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("000", "\u00a0000"),
    "thousands commas": PLAIN.replace("3000", '"3,000"').replace("-1234.25", '"(1,234.25)"'),
    "formats": PLAIN.replace("0.5", "50%").replace("1000", "1.0E+03").replace(",,", ",#N/A,"),
    "trailing minus": PLAIN.replace("-1234.25", "1234.25-"),
    "sep line": "sep=;\n" + GERMAN,
    "blank rows": "\n" + PLAIN.replace("b\n", "b\n,,\n  \n") + ",,\n\n",
    "title": "My run, seed 3\n\n" + PLAIN,
    "padded title": "Run 1, 2, 3 and 4, again;;\nSeed;3;\n;;\n" + GERMAN,
    "margins": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "spaces": PLAIN.replace(",", ", "),
    "units": PLAIN.replace("Phase\n", "Phase\nsteps,points,\n"),
    "units for all": PLAIN.replace("Phase\n", "Phase\n(steps),[points],text\n"),
    "dashes for units": PLAIN.replace("Phase\n", "Phase\n-,-,-\n"),
    "spaces around text": PLAIN.replace(",b", ", b\u00a0").replace(",c", ',"c "'),
    "full-width digits": PLAIN.replace("-1234.", "\uff0d\uff11234\uff0e").replace("2", "\uff12"),
    "two logs pasted": PLAIN.replace("3000,-1234.25,c", "Phase,Step,Return\nc,3000,-1234.25"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / "progress.csv").write_bytes(data)
        return {name: column.tolist() for name, column in read_log(tmp_path, **options).items()}

    return read


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_alike(read, variant):
    np.testing.assert_equal(read(VARIANTS[variant]), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.encode("cp1252"), "Windows-1252"),
        (PLAIN.rstrip(), "line 4 has no line break"),
        (PLAIN + "4000,1", "left out line 5"),
        (PLAIN + '4000,1,"d\ne', "left out line 5"),
        (PLAIN + "Average,-617,\n", "left out line 5"),
        ("One,two,three\n" + PLAIN, "took line 2 for the column names"),
    ],
)
def test_variants_that_warn(read, content, message):
    with pytest.warns(UserWarning, match=message):
        np.testing.assert_equal(read(content), EXPECTED)


def test_a_log_cut_anywhere_keeps_its_whole_rows(read):
    last = '4000,1.5,"é,\n"\n'.encode()
    for cut in range(len(last)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            log = read(PLAIN.encode() + last[:cut])
        np.testing.assert_equal({name: cells[:3] for name, cells in log.items()}, EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_torn_character_is_all_that_is_lost(read, encoding, is_given):
    phase = "é上😊한🚀"
    start = ("\ufeff" * (encoding != "utf-8") + PLAIN + "4000,1.5,d").encode(encoding)
    last = phase.encode(encoding)
    for cut in range(len(last) + 1):
        with pytest.warns(UserWarning, match="line 5 has no line break"):
            log = read(start + last[:cut], encoding=encoding if is_given else None)
        assert log["Phase"] == [*"ébc", "d" + last[:cut].decode(encoding, "ignore")]


@pytest.mark.parametrize("last", ["café noir", "süß"])
def test_a_last_row_without_a_line_break_counts_towards_the_encoding(read, last):
    with pytest.warns(UserWarning, match="Windows-1252|no line break"):
        assert read(f"a,b\n1,{last}".encode("cp1252"))["b"] == [last]


@pytest.mark.parametrize("name", ["<?xml encoding='koi8-r'?>", "<meta charset=koi8-r>"])
def test_markup_in_a_log_does_not_choose_its_encoding(read, name):
    assert read(f"{name},b\n1,é\n") == {name: [1], "b": ["é"]}
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(f"{name},b\n1,é\n".encode("cp1252")) == {name: [1], "b": ["é"]}


def test_a_log_in_none_of_the_encodings_keeps_its_numbers(read):
    with pytest.warns(UserWarning, match="give its encoding"):
        assert read("Step,Phase\n1,学習、評価\n2,b\n".encode("shift-jis"))["Step"] == [1, 2]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", b"\xfe\xff\0"])
def test_an_empty_log_is_read_quietly(read, caplog, content):
    assert read(content) == {}
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_log_of_one_letter(read, encoding):
    assert read("\ufeffa".encode(encoding)) == {"a": []}


@pytest.mark.parametrize("last", ["Ø", "xØ", "Ù", "xÚ", "Û"])
def test_a_last_letter_that_looks_like_half_a_surrogate(read, last):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(f"a,b\n1,{last}\n".encode("cp1252")) == {"a": [1], "b": [last]}


def test_reads_what_dowel_wrote_exactly(performance_log):
    for itr in range(3):
        log_performance(itr, make_trajectory_batch(seed=itr), 0.9)
        rows = performance_log.rows()
    log = read_log(performance_log.path)
    assert {name: column.tolist() for name, column in log.items()} == {
        name: [row[name] for row in rows] for name in rows[0]
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", {}),
        ("a,b\n", {"a": [], "b": []}),
        ("a,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
        ("a,0\nTrue,inf\nFALSE,-inf\n", {"a": [1, 0], "0": [np.inf, -np.inf]}),
        ("Loss\n1.125\n", {"Loss": [1.125]}),
        ("Title\nLoss\n1,5\n", {"Loss": [1.5]}),
        ('Run,Sizes,Loss\n1_0,"64,64",0.5\n', {"Run": ["1_0"], "Sizes": ["64,64"], "Loss": [0.5]}),
        (",a\n0,1\n", {"Column 1": [0], "a": [1]}),
    ],
)
def test_small_logs(read, content, expected):
    assert read(content) == expected


def test_a_stray_word_among_numbers_is_pointed_out(read):
    with pytest.warns(UserWarning, match=r"'oops' \(line 3, column 'b'\) is no number"):
        assert read("a,b\n1,2\n3,oops\n5,6\n")["b"] == ["2", "oops", "6"]


def test_options_settle_what_is_ambiguous(read):
    with pytest.raises(ValueError, match=r"'1\.234' \(line 2, column 'b'\) may be 1\.234 or 1234"):
        read("a;b\n1;1.234\n")
    assert read("a;b\n1;1.234\n", decimal=".")["b"] == [1.234]
    assert read("a;b\n1;1.234\n", decimal=",")["b"] == [1234]
    assert read("шаг\n1\n".encode("cp1251"), encoding="cp1251") == {"шаг": [1]}
    with pytest.raises(ValueError, match="decimal must be"):
        read(PLAIN, decimal=";")
    with pytest.raises(ValueError, match="no encoding"):
        read(PLAIN, encoding="nonesuch")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        # What a spreadsheet that expects decimal commas makes of 2.1659965525 and 0.75.
        ("a;b\n21.659.965.525;0.75\n", "needs a decimal point, but .* needs a decimal comma"),
        ("a;b\n1;0.5\n2;0,5\n", "needs a decimal point, but .* needs a decimal comma"),
        ('a,b\n1,"12,000"\n', "may be 12000 or 12"),
        ("1,2\n3,4\n", "line 1 has numbers"),
        ("a,b\n1,2\n3,4,5\n", "line 3 has 3 cells"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2 opens a quote"),
        (b"PK\x03\x04", "workbook"),
        (b"a\0b", "not CSV text"),
        ("a,b\n1,x\0\n2,y\n", "line 2 has a NUL"),
        ("a,b\n1,2\n" + "\0" * 99 + "3,4\n", "line 3 has a NUL"),
        ("a,b\n1,2\n".encode("utf-16-le"), "Give its encoding"),
    ],
)
def test_errors_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=rf"progress\.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize("text", ["0,1\n1.5,2.5\n1,2\n", "1.5,2.5\n3,4\n", "1;2\n3;4\n"])
def test_a_table_without_names_is_refused(tmp_path, text):
    (tmp_path / "progress.csv").write_text(text)
    with pytest.raises(ValueError, match="line 1 has numbers, where the column names"):
        read_log(tmp_path)


@pytest.mark.parametrize("number", ["200.0", "0.30000000000000004", "18.05148047890571"])
def test_digits_with_commas_are_text_in_a_log_that_no_spreadsheet_has_saved(read, number):
    log = f'Return,Sizes,TotalEnvSteps\n{number},"256,256","1,000"\n0.5,64,"2,000"\n'
    assert (read(log)["Sizes"], read(log)["TotalEnvSteps"]) == (["256,256", "64"], [1000, 2000])
    for columns in (
        read(log, decimal="."),
        read(log.replace("\n", "\r\n")),
        read(log.replace(number, "18.0514804789057")),
    ):
        assert columns["Sizes"] == [256256, 64]
