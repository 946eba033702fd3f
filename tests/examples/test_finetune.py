"""The example's reading of its file. tests/hub runs it on real models."""

import csv

import finetune
import numpy as np
import pytest
import texts

TEXTS = ['a "good, fine" film', "dull", "café"]


def read(tmp_path, text):
    (path := tmp_path / "data.txt").write_text(text, "utf-8", newline="")
    table = texts.read_table(path)
    train, held_out = texts.split(table)
    labels = texts.class_numbers(table, train, held_out)[1]
    return table.texts.tolist(), labels.tolist(), sorted(train), held_out.tolist()


@pytest.mark.parametrize(
    "text",
    [
        'split\tlabel\ttext\ntrain\t1\ta "good, fine" film\ntrain\t0\tdull\ndev\t1\tcafé',
        '\ufeffText;Label;Split\r\n"a ""good, fine"" film";1.0;Train\r\ndull;0;train\r\n'
        "café; 1 ;DEV\r\n\r\n",
        'id,split,text,label\n7,train,"a ""good, fine"" film",Pos\n8,train,dull,neg\n'
        "9,test,café,pos\n",
        '"split"\t"label"\t"text"\n"train"\t1\t"a ""good, fine"" film"\n"train"\t0\t"dull"\n'
        '"dev"\t1\t"café"\n',
        'Reviews\n"Exported, in part\nText, and its rating\n\n;;\nsplit;label;text\n'
        'train;1;"a ""good, fine"" film"\ntrain;0;dull\ndev;1;café\n',
    ],
)
def test_a_table_reads_alike_however_it_is_written(tmp_path, text):
    assert read(tmp_path, text) == (TEXTS, [1, 0, 1], [0, 1], [2])


def test_a_tenth_is_held_out_where_the_file_names_no_split():
    train, held_out = texts.split(texts.Table(np.array(["a"] * 30), None, None))
    assert len(held_out) == 3 and sorted([*train, *held_out]) == list(range(30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "delimiter|columns"),
        ("sentence,label\na,1\n", "the columns `text` and `label`"),
        ("text,label\na, b,1\n", "2 fields in line 2, saw 3"),
        ("Notes\n\ntext,label\na, b,1\n", "2 fields in line 4, saw 3"),
        ("Notes\ntext,label\n,\n ,0\n", "Row 4 has an empty `text`"),
        ("text,label\n", "at least two rows"),
        ("text,split\na,train\nb,train\nc,dev\n", "needs a column `label`"),
        ("text,label\na,1\nb,\nc,0\n", "empty `label`"),
        ("text,label\na,1\n ,0\nc,0\n", "Row 3 has an empty `text`"),
        ("text,label\na,1\nb,n/a\nc,0\n", "no number.*n/a"),
        ("text,label\na,1\nb,NaN\nc,0\n", "no number.*nan"),
        ("text,label\na,good\nb,#DIV/0!\nc,bad\n", "missing value.*div/0"),
        ("text,label,split\na,1,trian\n", "trian"),
        ("text,label,split\na,1,train\nb,0,train\nc,2,dev\n", "all that the held-out rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises((ValueError, csv.Error), match=cause):
        read(tmp_path, text)


def test_the_command_says_what_to_do(tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"Cannot use .*absent"):
        finetune.main(["--data", str(tmp_path / "absent.tsv")])
    with pytest.raises(SystemExit):
        finetune.main(["--data", "any", "--quantize", "INT8"])
    assert "add --lora" in capsys.readouterr().err
