"""Text files as people save them give the clean table's result, or a message that names the cause."""

import bz2
import gzip
import lzma
import sys
import unicodedata
import zipfile
from importlib import import_module
from io import BytesIO

import numpy as np
import pandas as pd
import pytest

import betahat as bh

FORMULA = "y ~ city + day + price + count + ok"


def make_table(size):
    rng = np.random.default_rng(size)
    table = pd.DataFrame(
        {
            "city": rng.choice(["Zürich", "São Paulo", "Oslo, N"], size),
            "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, size), "D"),
            "price": rng.normal(1500, 900, size).round(2),
            "count": rng.integers(0, 5000, size),
            "ok": rng.random(size) < 0.5,
            "unused": "a",
            "y": rng.normal(size=size).round(3),
        }
    )
    table.loc[[3, 17], "price"] = np.nan
    table.loc[5, "city"] = None
    return table


@pytest.fixture(scope="module", params=[40, 2500], ids=["short", "long"])
def table(request):
    return make_table(request.param)


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def text(table, **options):
    return table.to_csv(index=False, **{"lineterminator": "\n", **options})


def spelt(table, form, points=False):
    swap = str.maketrans(".,", ",.") if points else {}
    cell = lambda value: form.format(value).translate(swap) if value == value else ""  # noqa: E731
    y = table.y.astype(str).str.translate(swap)
    return table.assign(price=table.price.map(cell), count=table["count"].map("{:,}".format).str.translate(swap), y=y)


def with_line(content, place, line):
    lines = content.split("\n")
    return "\n".join([*lines[:place], line, *lines[place:]])


def zipped(**members):
    with zipfile.ZipFile(buffer := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name.replace("_", "."), content)
    return buffer.getvalue()


zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
SURVEY_HEADER = "Where?,When?,How much?,How many?,All right?,,Your score\n" + ",".join(['"{""ImportId"":""Q""}"'] * 7)
SAME = {
    "clean": text,
    "semicolons and decimal commas": lambda t: text(t, sep=";", decimal=","),
    "tabs": lambda t: text(t, sep="\t"),
    "bars": lambda t: text(t, sep="|"),
    "spaces": lambda t: text(t, sep=" ", na_rep="NA"),
    "quoted decimal commas": lambda t: text(t, decimal=","),
    "all quoted": lambda t: text(t, quoting=1),
    "space after separator": lambda t: text(t, sep="\t", quoting=1).replace("\t", ", "),
    "padded": lambda t: text(t, sep="\t").replace("\t", " ; "),
    "crlf": lambda t: text(t, lineterminator="\r\n"),
    "cr": lambda t: text(t, lineterminator="\r"),
    "no last line end": lambda t: text(t).rstrip(),
    "byte-order mark": lambda t: text(t).encode("utf-8-sig"),
    "utf-16": lambda t: text(t, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "code page": lambda t: text(t).encode("cp1252"),
    "decomposed accents": lambda t: unicodedata.normalize("NFD", text(t)[:500]) + text(t)[500:],
    "no-break space": lambda t: text(t).replace("São Paulo", "São\xa0Paulo", 1),
    "gzip": lambda t: gzip.compress(text(t).encode()),
    "bzip2": lambda t: bz2.compress(text(t).encode()),
    "xz": lambda t: lzma.compress(text(t).encode()),
    "zstd": lambda t: zstd.compress(text(t).encode()),
    "zip": lambda t: zipped(readme_txt="About", data_csv=text(t, sep=";")),
    "doubled returns": lambda t: text(t, lineterminator="\r\r\n", quoting=1),
    "aligned columns": lambda t: (
        "  " + text(t, sep="\t", na_rep="NA", quoting=1).replace("\t", "   ").replace("\n", " \n ")
    ),
    "commented header": lambda t: "# " + text(t),
    "commented header among spaces": lambda t: "# " + text(t, sep=" ", na_rep="NA"),
    "row of units": lambda t: with_line(text(t), 1, ",date,€/kg,pieces,,,%"),
    "units after an empty row": lambda t: with_line(text(t), 1, "\n,date,€/kg,pieces,,,%"),
    "survey export": lambda t: with_line(text(t), 1, SURVEY_HEADER),
    "code fence": lambda t: "```csv\n" + text(t) + "```\n",
    "note with commas": lambda t: text(t) + "Source: Smith, Jones and Lee\n",
    "long cell": lambda t: text(t).replace(",a,", "," + "w" * 300_000 + ",", 1),
    "separators after rows alone": lambda t: text(t).replace("\n", ",,\n").replace(",,\n", "\n", 1),
    "spreadsheet errors": lambda t: text(t, na_rep="#VALUE!"),
    "percentages": lambda t: text(t.assign(y=t.y.map("{:.1%}".format))),
    "trailing minus": lambda t: text(t.assign(y=t.y.astype(str).str.replace(r"^-(.*)", r"\1-", regex=True))),
    "title lines": lambda t: "Prices by city; y and more\nExported,2024-01-01\n\n" + text(t),
    "separator line": lambda t: "sep=;\n" + text(t, sep=";"),
    "header in capitals": lambda t: text(t.rename(columns=str.upper)),
    "header cell of two lines": lambda t: text(t.rename(columns={"unused": "not\nused"})),
    "cell of several lines": lambda t: text(t.assign(unused='a,\n\n"b"\n')),
    "inch marks": lambda t: text(t).replace(",a,", ',5",', 3),
    "index column": lambda t: t.to_csv(),
    "empty rows": lambda t: with_line(with_line(with_line(text(t), 9, ""), 20, ",,,,,,"), 25, "  ") + "\n,,,,,,\n",
    "trailing separator": lambda t: text(t).replace("\n", ",\n"),
    "notes below": lambda t: text(t) + "\nSource: a survey,,,,,,\nAll prices in euros\n",
    "NA": lambda t: text(t, na_rep="NA"),
    "#N/A": lambda t: text(t, na_rep="#N/A"),
    "dot for missing": lambda t: text(t, na_rep="."),
    "thousands commas": lambda t: text(spelt(t, "{:,.2f}")),
    "thousands points": lambda t: text(spelt(t, "{:,.2f}", points=True), sep=";"),
    "thousands points among tabs": lambda t: text(spelt(t, "{:,.2f}", points=True), sep="\t"),
    "currency": lambda t: text(spelt(t, "{:.2f} €")),
    "typographic minus": lambda t: text(t.assign(y=t.y.astype(str).str.replace("-", "−"))),
    **{
        form: lambda t, form=form: text(t, date_format=form)
        for form in [
            "%d/%m/%Y",
            "%m/%d/%Y %I:%M %p",
            "%d.%m.%Y",
            "%d %b %Y",
            "%B %d, %Y",
            "%d%b%Y:%H:%M:%S",
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y-%m-%d %H:%M+00:00",
            "%Y-%m-%d %H:%M:%S UTC",
        ]
    },
}


def assert_same(fit, expected):
    assert fit.nobs == expected.nobs
    pd.testing.assert_frame_equal(fit.table(), expected.table(), rtol=1e-9)


@pytest.mark.parametrize("way", SAME)
def test_a_way_of_saving_gives_the_clean_result(way, table, write):
    fit, expected = bh.lm(FORMULA, write(SAME[way](table))), bh.lm(FORMULA, table)
    assert_same(fit, expected)
    assert fit.residuals.index.equals(expected.residuals.index)


@pytest.mark.parametrize("way", ["utf-16", "cr", "gzip", "cell of several lines", "title lines", "notes below"])
def test_blocks_may_end_anywhere(way, write, monkeypatch):
    monkeypatch.setattr("betahat.data.files.delimited._BLOCK_BYTES", 5003)
    table = make_table(2500)
    assert_same(bh.lm(FORMULA, write(SAME[way](table))), bh.lm(FORMULA, table))


def with_cell(table, column, cell, row=-5):
    changed = table.astype({column: object})
    changed.loc[changed.index[row], column] = cell
    return changed


@pytest.mark.parametrize(("column", "cell"), [("price", "about 12"), ("count", "1_000"), ("day", "soon")])
def test_a_stray_word_is_named_with_its_line(column, cell, table, write):
    table = table.assign(day=table.day.dt.strftime("%Y-%m-%d"))
    path = write("A title\n" + text(with_cell(table, column, cell)))
    with pytest.raises(bh.DataError, match=rf"'{column}'.*line {len(table) - 2} of data.csv has '{cell}'"):
        bh.lm(FORMULA, path)
    assert bh.lm(FORMULA, bh.read(path, missing=cell)).nobs == len(table) - 4


def test_a_line_is_counted_across_blocks(write, monkeypatch):
    monkeypatch.setattr("betahat.data.files.delimited._BLOCK_BYTES", 40_000)
    with pytest.raises(bh.DataError, match="line 2497 of"):
        bh.lm(FORMULA, write(text(with_cell(make_table(2500), "price", "x"))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: text(t) + "Total,,1,2,,,3\n", "summary.*skip_footer=1"),
        (lambda t: text(t) + "\nMean,,1,2,,,3\nSD,,1,2,,,3\nN,,9,9,,,9\n", "'Mean', 'SD', 'N'.*skip_footer=3"),
        (lambda t: t.to_csv() + "SD,,,1,2,,,3\nFrom a survey\n", "'SD'.*skip_footer=2"),
        (lambda t: with_line(text(t), 30, "Oslo,2023-01-01,5,True,a,3"), "6 fields on line 31.*fill=True"),
        (lambda t: text(t, sep=" ", na_rep="NA").replace("unused", "not used"), "7 fields on line 2 .*8 in the header"),
        (lambda t: text(t.assign(y=t.y.map("{:.1%}".format))).replace("%\n", "\n", 9), "percentages, and also"),
        (lambda t: text(t.assign(price=t.price.fillna(1).map("CHF {:.2f}".format))), "Remove the 'CHF'"),
        (lambda t: text(t.assign(note="")) + ",,1,2,,,3,Total\n", "'Total'.*skip_footer=1"),
        (lambda t: zipped(a_csv=text(t), b_csv=text(t)), "one table.*a.csv, b.csv"),
        (lambda t: with_line(text(t), 30, "Oslo,2023-01-01,1,5,2,True,a,3"), "8 fields on line 31"),
        (lambda t: text(t).replace(",a,", ',"a,', 1), "quote on line 2 "),
        (lambda t: text(t.assign(price=t.price.abs().fillna(1).astype(str) + " kg")), "line 2 .*Remove the 'kg'"),
        (lambda t: text(t.assign(price=t.price.astype(object).where(t.index % 3 == 0, "low"))), "has 'low'"),
        (lambda t: text(t.assign(day="01/02/2024")), "day may come first.*date_format"),
        (lambda t: text(t.assign(price="1,234", y=t["count"])), "'1,234'.*decimal"),
        (lambda t: text(spelt(t, "{:,.2f}", points=True)), "'count'.*decimal"),
        (lambda t: text(t.rename(columns={"unused": "price"})), "2 columns named 'price'"),
        (lambda t: text(t[:0]), "no usable rows"),
        (lambda t: "", "empty"),
        (lambda t: gzip.compress(text(t).encode())[:-20], "Cannot read data.csv"),
    ],
)
def test_a_faulty_or_ambiguous_file_says_why(change, message, table, write):
    with pytest.raises(bh.DataError, match=message):
        bh.lm(FORMULA, write(change(table)))


def test_options_settle_what_a_file_does_not(write):
    path = write("x;g;d;y\n1.200;1;01/02/2024;1\n2.400;2;01/03/2024;3\n3.000;1;01/05/2024;4\n9;9;;9\n")
    options = {"date_format": "%d/%m/%Y", "skip_footer": 1, "header_line": 1, "separator": ";", "text": "g"}
    columns = bh.lm("y ~ 0 + x + d + g", bh.read(path, decimal=",", **options)).design_matrix()
    assert columns.to_dict("list") == {
        "x": [1200, 2400, 3000],
        "d": [19754, 19783, 19844],
        "g[1]": [1, 0, 1],
        "g[2]": [0, 1, 0],
    }
    assert bh.lm("y ~ x", bh.read(path, decimal=".", **options)).design_matrix().x.tolist() == [1.2, 2.4, 3]


def test_text_in_another_encoding_than_the_first_lines_names_the_option(write):
    path = write(b"g,y\n" + b"a,1\nb,2\n" * 20_000 + "é,3\n".encode("cp1252"))
    with pytest.raises(bh.DataError, match="encoding='cp1252'"):
        bh.lm("y ~ g", path)
    assert bh.lm("y ~ g", bh.read(path, encoding="cp1252")).coef["g[T.é]"] == pytest.approx(2)


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", ".")])
def test_a_column_may_start_as_whole_numbers_or_empty(separator, mark, write, rng):
    table = pd.DataFrame(rng.integers(0, 9, (30_000, 3)), columns=["x", "z", "y"]).astype(object)
    table.loc[29_990:, "x"] = 2.75
    table.loc[:20_000, "z"] = None
    path = write(text(table.astype(str).replace("2.75", f"2{mark}75"), sep=separator))
    assert_same(bh.lm("y ~ x + z", path), bh.lm("y ~ x + z", table.astype(float)))


def test_each_file_has_its_own_conventions(table, write, tmp_path):
    write(text(table[:0]), "part0.csv")
    write(text(table[:20]), "part1.csv")
    write(text(table[20:].iloc[:, ::-1], sep=";", decimal=","), "part2.csv")
    assert_same(bh.lm(FORMULA, str(tmp_path / "part*.csv")), bh.lm(FORMULA, table))


def test_new_rows_with_gaps_keep_their_places(write):
    data = {"g": ["New York", "Oslo"] * 3, "x": [1, 2, 3, 5, 8, 9], "y": [1, 2, 4, 4, 7, 9]}
    for gap in ('""', ""):
        assert bh.lm("y ~ x", data).predict(write(f"x\n1\n{gap}\n3\n")).isna().tolist() == [False, True, False]
    assert len(bh.lm("y ~ g", data).predict(write("g,y\nOslo,1\nNew York,\nNew York,\n"))) == 3


def test_long_identifiers_stay_apart(write, rng):
    table = pd.DataFrame({"id": [f"9007199254740993{i % 7}" for i in range(50)], "y": rng.normal(size=50)})
    assert_same(bh.lm("y ~ 1", write(text(table))).robust(cluster="id"), bh.lm("y ~ 1", table).robust(cluster="id"))


def test_a_wrong_path_or_option_is_explained(write, tmp_path):
    path = write("x,y\n1,2\n")
    with pytest.raises(bh.DataError, match=r"Did you mean 'data\.csv'"):
        bh.lm("y ~ x", tmp_path / "date.csv")
    with pytest.raises(bh.DataError, match="folder"):
        bh.lm("y ~ x", tmp_path)
    with pytest.raises(bh.BetahatError, match="encoding='klingon'"):
        bh.read(path, encoding="klingon")


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x"])
def test_a_short_and_a_long_row_do_not_cancel(formula, write, monkeypatch):
    monkeypatch.setattr("betahat.data.files.delimited._BLOCK_BYTES", 2000)
    rows = [f"{k},{k % 7}.5,{k % 5}.25" for k in range(2000)]
    rows[700:702] = ["1,2.5", "3.25,4,5.5,6.25"]
    with pytest.raises(bh.DataError, match="2 fields on line 702 "):
        bh.lm(formula, write("\n".join(["x,y,z", *rows])))


def test_options_skip_header_rows_and_fill_short_ones(write):
    path = write("x,y,note\n1,10,\n1,2,a\n2,4\n3,7\n")
    assert bh.lm("y ~ x", bh.read(path, header_rows=2, fill=True)).coef["x"] == pytest.approx(2.5)


def test_rows_of_data_are_not_taken_for_units_or_summaries(write):
    with pytest.raises(bh.DataError, match=r"line 2 .*'absent'"):
        bh.lm("y ~ 1", write("name,y\nAda,absent\nBo,3\nCy,4\n"))
    assert bh.lm("y ~ 1", write("state,y\nRI,1\nSC,3\nSD,4\n")).nobs == 3
    assert bh.lm("y ~ dose", write("dose,y\n25%,1\n50%,3\n75%,4\n")).nobs == 3
    rows = ["Average,1", "Average,2", *["Good,3"] * 40, "Average,4"]
    assert bh.lm("y ~ g", write("\n".join(["g,y", *rows]))).nobs == 43


@pytest.mark.parametrize("word", ["±1", "µg", "°C", "naïve", "–", "§ 5", "Ω", "½", "Ärzte", "東京"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_few_letters_beyond_ascii_keep_their_spelling(word, encoding, write):
    path = write(f"g,y\n0a,1\n0a,2\n{word},4\n".encode(encoding))
    assert list(bh.lm("y ~ 0 + g", path).coef.index) == ["g[0a]", f"g[{word}]"]


def test_a_later_row_settles_the_decimal_mark(write):
    path = write("x;y\n" + "1.200;1\n2.400;2\n" * 400 + "3,5;3\n")
    assert bh.lm("y ~ x", path).design_matrix().x.iloc[[0, -1]].tolist() == [1200, 3.5]


@pytest.mark.parametrize("digits", [17, 25])
@pytest.mark.parametrize("gap", ["", "NA"])
def test_identifiers_that_turn_long_late_stay_apart(digits, gap, write):
    ids = [*[1, 2] * 300, gap, *[10**digits + k for k in range(5)] * 2]
    path = write("id,y\n" + "".join(f"{key},{k % 7}\n" for k, key in enumerate(ids)))
    assert list(bh.lm("y ~ 0 + C(id)", path).coef.index)[-2:] == [f"C(id)[{10**digits + k}]" for k in (3, 4)]


def test_codes_that_are_equal_as_numbers_stay_apart(write):
    path = write("a,b,y\n" + "007,250.1,1\n7,250.10,2\n8,250.2,4\n" * 2)
    assert bh.lm("y ~ C(a)", path).rank == bh.lm("y ~ C(b)", path).rank == 3
    assert bh.lm("y ~ 1", path, weights="a").coef.iloc[0] == pytest.approx((7 + 14 + 32) / 22)


def test_na_is_a_level_where_the_user_or_the_fit_says_so(write):
    path = write("country,y\nNA,1\nZA,2\nNA,3\nZA,6\n,9\n")
    fit = bh.lm("y ~ country", bh.read(path, text="country"))
    assert fit.nobs == 4
    np.testing.assert_allclose(fit.predict(path), [2, 4, 2, 4, np.nan])


def test_missing_codes_can_belong_to_one_column(write):
    path = write("x,y\n9,1\n1,9\n2,4\n3,7\n")
    assert bh.lm("y ~ x", bh.read(path, missing={"x": 9})).residuals.index.tolist() == [1, 2, 3]
    with pytest.raises(bh.DataError, match="missing='z' is not a column"):
        bh.lm("y ~ x", bh.read(path, missing={"z": 9}))


@pytest.mark.parametrize("sign", "£€¥")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_currency_sign_alone_does_not_make_a_factor(sign, encoding, write, rng):
    prices = rng.uniform(0, 99, 100).round(2)
    path = write(("x,y\n" + "".join(f"{sign}{price},{price % 1}\n" for price in prices)).encode(encoding))
    assert bh.lm("y ~ x", path).design_matrix().x.tolist() == prices.tolist()


def test_cyrillic_in_its_code_page(write):
    path = write("город,y\nМосква,1\nКазань,2\nМосква,4\n".encode("cp1251"))
    assert list(bh.lm("y ~ город", path).coef.index) == ["Intercept", "город[T.Москва]"]
