"""Column names match whatever their case and spacing."""

import pytest

from rollmesh import InputError
from rollmesh.data.columns import find_column, look_up


def test_columns_are_found_whatever_their_case_and_spaces():
    row = {"Final  Answer": 1, "Prompt": 2, "question": 3, "Reward Model": {"Ground-Truth": 4}}
    assert (look_up(row, "final_answer"), look_up(row, "reward_model.ground_truth")) == (1, 4)
    assert find_column(row, ["problem", "prompt"]) == "Prompt"
    assert find_column(row, ["prompt", "question"]) == "question"
    with pytest.raises(InputError, match="both `Answer` and `ANSWER` could be the column"):
        look_up({"Answer": 1, "ANSWER": 2}, "answer")


@pytest.mark.parametrize(
    ("header", "parameter", "settings"),
    [
        ("prompt,Answer", "answer", []),
        ("Question,Answer", "Answer", ["data.columns.answer=Answer"]),
        ("The Task,Final Answer", "final_answer", ["data.columns.prompt=the_task"]),
    ],
)
def test_a_reward_gets_a_column_whatever_its_case(project, write, header, parameter, settings):
    write("rows/train.csv", f"Problem, set 3\n{header}\na,007\nb,1e3\n")
    project.set_reward(
        f"def score(completions, {parameter}):\n    return [len(each) for each in {parameter}]"
    )
    run = project.train(f"data.train={project.path / 'rows'}", *settings)
    assert set(run.column("reward")) == {3}
