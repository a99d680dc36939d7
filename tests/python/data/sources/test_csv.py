"""How the cells and the header of a CSV file are read."""

import pandas
import pytest

from data_files import Read


def test_a_column_is_numeric_only_if_its_numbers_print_back_as_written(write):
    columns = {
        "prompt": ["1", "2"],
        "whole": [12, -3],
        "point": [2.0, 1e-05],
        "gap": [None, 5],
        **{f"c{index}": ["1", cell] for index, cell in enumerate(["007", "1e3", "NA", "1.50"])},
        **{f"d{index}": ["1", cell] for index, cell in enumerate(["nan", " 1", "1_0", "٣", "-0"])},
    }
    lines = [columns, *zip(*columns.values(), strict=True)]
    content = "\n".join(",".join(str(cell).replace("None", "") for cell in row) for row in lines)
    read = Read(write("rows.csv", content))
    assert repr({name: read.column(name) for name in columns}) == repr(columns)


def test_the_prompt_column_stays_text_and_a_capitalised_header_is_lowered(write):
    read = Read(write("rows.csv", "text,Question,Answer\n1,2,3\n"))
    assert read.rows == [{"text": 1, "question": "2", "answer": 3}]


def test_the_cell_that_turns_a_columns_numbers_into_text_is_named(write):
    read = Read(write("rows.csv", 'prompt,answer\na,1\nb,"1,200"\nc,3\n'))
    assert read.column("answer") == ["1", "1,200", "3"]
    assert "`answer` are read as text, since line 3 has '1,200'" in read.notes


@pytest.mark.parametrize(
    "title",
    ["Problem, set 3", "Sums, week 3", "# Exported: today\n# By: me", "My sums,,\n,,", "sep=,"],
)
@pytest.mark.parametrize(
    "table",
    [
        "prompt,answer\na,1\n",
        "id,prompt\n1,a\n",
        "Problem,Level\na,b\n",
        "Question, Answer\na, 1\n",
        "question;answer\na, b;1\n",
        "id,prompt,answer\n1,a,2\n",
        "prompt\na\n",
    ],
)
def test_a_title_changes_no_row_and_is_named(write, title, table):
    titled = Read(write("titled.csv", f"{title}\n{table}"))
    assert titled.rows == Read(write("plain.csv", table)).rows
    assert title.splitlines()[0] in titled.notes


@pytest.mark.parametrize(
    "content",
    [
        "prompt,kind\nhello,text\n",
        "Prompt,Kind\nhello,problem\n",
        "prompt,german\nquestion,Frage\n",
        "prompt,kind,format\nhi,question,text\n",
        "prompt,notes;misc\nhi,x\n",
        'prompt,"two\nlines"\nhi,x\n',
        "prompt\nSolve |x| = 1; 'tis easy\n",
    ],
)
def test_a_row_is_not_taken_for_the_header(write, content):
    path = write("rows.csv", content)
    read = Read(path)
    assert read.rows == pandas.read_csv(path).rename(columns=str.lower).to_dict("records")
    assert not read.notes
