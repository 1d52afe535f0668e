import numpy as np
import pandas as pd
import pytest

from mlflow_xai import InputError
from mlflow_xai.config import Options, parse
from mlflow_xai.data.files import read_config, read_data
from tests import zoo

CLEAN = "x,y,group\n1.5,0,None\n-2,1,NA\n3e2,1,\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n"),
        "\ufeff" + CLEAN,
        "\n,,\n" + CLEAN.replace("\n-", "\n\n,,\n-") + "\n,,\n",
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"'),
        ",x,y,group\n0,1.5,0,None\n1,-2,1,NA\n2,3e2,1,\n",
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(text, tmp_path):
    (tmp_path / "data.CSV").write_bytes(text.encode())
    frame = read_data(tmp_path / "data.CSV", Options()).frame
    assert frame.fillna("-").to_dict("list") == {"x": [1.5, -2, 300], "y": [0, 1, 1], "group": ["None", "NA", "-"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Results of May\n" + CLEAN.encode(), "lines above the header"),
        (b"Results of May,,\n\n" + CLEAN.encode(), "lines above the header"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode() * 2, "repeats its header"),
        (CLEAN.encode() + b"1,2,3,4\n", "line 5"),
        (b"x,y\n1,2,3\n4,5,6\n", "line 2"),
        (b"x,x\n1,2\n", "twice"),
        (b"\n", "empty"),
        (CLEAN.encode() + b"Total,2,\n", "row of totals"),
        (b"x,y\n1,1\n2,1\n5,0\n4,1\n12,3\n", "row of totals"),
        (CLEAN.replace("group\n", "group\nkg,,\n").encode(), "'kg'.*row of units"),
        (b"input,outcome,person\n" + CLEAN.encode(), "second header row"),
        (b"measured,,person\n" + CLEAN.encode(), "one row only"),
        (b"measured,measured,person\n" + CLEAN.encode(), "one row only"),
        (b"x;y\n1,234;0\n5;1\n", "'1,234'.*decimal comma"),
        (b"x;y\n1.234,5;0\n5;1\n", "decimal comma"),
        (CLEAN.replace("1.5", "1,5").encode(), "line 2.*decimal comma"),
    ],
)
def test_a_table_that_is_not_plain_gets_a_message(content, message, tmp_path):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_data(tmp_path / "data.csv", Options())


def test_rows_that_only_resemble_units_or_totals_are_kept(tmp_path):
    (tmp_path / "data.csv").write_text("cover,region\ntotal,other\npartial,1\npartial,2\ntotal,3\n")
    assert read_data(tmp_path / "data.csv", Options()).size == 4


def test_each_format_gives_the_same_result():
    x, labels, groups = zoo.normal(70, 6), np.arange(70) % 3, np.resize(["a", "b"], 70)
    frame = pd.DataFrame(x).rename(columns=str).assign(y=labels, g=groups)
    frame.to_csv("data.csv", index=False)
    frame.to_parquet("data.parquet")
    np.savez("data.npz", inputs=x, y=labels, g=groups)
    options = {"targets": "y", "sensitive": ["g"], "metrics": "sparseness"}
    for name in ("data.csv", "data.parquet", "data.npz"):
        assert zoo.evaluate(zoo.mlp(), name, **options).metrics == zoo.evaluate(zoo.mlp(), frame, **options).metrics


def test_an_archive_is_never_unpickled(tmp_path):
    np.savez("data.npz", inputs=np.array([{}], dtype=object))
    with pytest.raises(InputError, match="never unpickled"):
        read_data(tmp_path / "data.npz", Options())


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: !!python/name:os.getcwd", "not plain YAML"),
        ("seed: 1\nseed: 2", "twice"),
        ("- seed", "option: value"),
        ("seed: " + "[" * 5000, "nested"),
        (BOMB, "expands"),
    ],
    ids=lambda value: value[:20],
)
def test_a_config_that_is_not_plain_is_refused(text, message, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "config.yaml")


def test_yaml_keeps_names_as_written_and_reads_other_options_as_values(tmp_path):
    names = "classes: [no, yes, 1.10, 2, true]\nprivileged: {on: 010}\nsensitive: 2024-01-01\n"
    (tmp_path / "config.yaml").write_text(names + "baseline: 0.50\nprogress: no\nexplainers: {saliency: {abs: off}}")
    assert parse(read_config(tmp_path / "config.yaml")) == Options(
        classes=["no", "yes", "1.10", 2, True],
        privileged={"on": "010"},
        sensitive=["2024-01-01"],
        baseline=0.5,
        progress=False,
        explainers={"saliency": {"abs": False}},
    )


def test_a_config_from_windows_reads_as_the_clean_one(tmp_path):
    (tmp_path / "config.yaml").write_bytes("\ufeffxai:\r\n  seed: 3\r\n\r\n  sensitive: sex\r\n".encode())
    assert parse(read_config(tmp_path / "config.yaml")) == Options(seed=3, sensitive=["sex"])
