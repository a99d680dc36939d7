"""Reading a YAML recipe and its command-line overrides."""

import hypothesis
import hypothesis.strategies as st
import pytest

from rollmesh import InputError
from rollmesh.config.recipe_file import dump_recipe, load_recipe

LEAST = "model: org/name\ndata: {train: rows.jsonl}\nreward: r.py:score\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content=LEAST, *overrides):
        path = tmp_path / "first.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(path, overrides)

    return write_and_load


def test_paths_are_relative_to_where_they_were_written(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    recipe = load(LEAST, "data.eval=test.jsonl")
    assert recipe.model == "org/name"
    assert recipe.output == tmp_path / "runs/first"
    assert recipe.data.train == [f"{tmp_path}/rows.jsonl"]
    assert recipe.data.eval == [f"{tmp_path}/here/test.jsonl"]
    assert recipe.reward[0].function == f"{tmp_path}/r.py:score"


def test_yaml_scalars_are_read_by_the_type_of_their_key(load):
    recipe = load(
        LEAST + "optimizer: {lr: 1e-5}\nseed: 010\nsampling: {stop: no}\noutput: 2024\nloss:\n"
    )
    assert (recipe.optimizer.lr, recipe.seed, recipe.sampling.stop) == (1e-5, 10, ["no"])
    assert recipe.output.name == "2024"
    assert load(LEAST, "sampling.stop=#### a: b").sampling.stop == ["#### a: b"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_loads(load, encoding):
    assert load(LEAST.replace("\n", "\r\n").encode(encoding)) == load()


def test_a_rewards_arguments_keep_their_types(load):
    content = LEAST.replace("r.py:score", "{function: f, args: {a: false, b: 1e-3, c: '7', d: no}}")
    recipe = load(content, "reward.args.e=20")
    assert recipe.reward[0].args == {"a": False, "b": 0.001, "c": "7", "d": "no", "e": 20}
    assert load(dump_recipe(recipe)) == recipe


def test_a_templates_variables_keep_their_types(load):
    content = LEAST + "chat_template_kwargs: {enable_thinking: false, budget: 512, tag: '1e3'}"
    recipe = load(content, "chat_template_kwargs.brief=TRUE", "chat_template_kwargs={mode: 'off'}")
    assert repr(recipe.chat_template_kwargs) == repr(
        {"enable_thinking": False, "budget": 512, "tag": "1e3", "brief": True, "mode": "off"}
    )
    assert load(dump_recipe(recipe)) == recipe
    with pytest.raises(InputError, match="enable_thinking` is no"):
        load(LEAST, "chat_template_kwargs.enable_thinking=no")


@pytest.mark.parametrize("token", ["<|im_end|>", "[EOS]", "</s>"])
def test_an_end_token_stays_as_typed(load, token):
    assert load(LEAST, f"eos_token={token}").eos_token == token
    assert load(LEAST + f"eos_token: {token}").eos_token == token


def test_a_chat_template_is_a_path_a_hub_name_or_jinja_text(load, tmp_path):
    for name in ("a.jinja", "b/c.j2", "tokenizer_config.json", "d.txt", "./model"):
        assert load(LEAST + f"chat_template: {name}").chat_template == str(tmp_path / name)
    for value in ("org/name", "{% for m in messages %}<a/>{{ m.content }}</s>{% endfor %}"):
        assert load(LEAST, f"chat_template={value}").chat_template == value


def test_an_image_column_is_false_unless_it_is_quoted(load):
    assert load(LEAST, "data.columns.images=false").data.columns.images is False
    assert load(LEAST, "data.columns={images: False}").data.columns.images is False
    assert load(LEAST, "data.columns.images='false'").data.columns.images == "false"


def test_steps_and_epochs_replace_each_other_on_the_command_line(load):
    assert load().steps == 100
    recipe = load(LEAST + "steps: 5", "epochs=2")
    assert (recipe.steps, recipe.epochs) == (None, 2)


def test_a_dumped_recipe_reads_back(load):
    for recipe in (
        load(),
        load(
            LEAST,
            "epochs=1",
            "workers=1",
            'sampling.stop=["\\n", "null"]',
            "placement.train.recompute=true",
        ),
    ):
        assert load(dump_recipe(recipe)) == recipe


@pytest.mark.quick
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("optimiser: {lr: 1}", "`optimiser` is not a known key. The nearest is `optimizer`."),
        ("sampling: {temprature: 1}", "The nearest is `sampling.temperature`."),
        ("sampling: {max_tokens: 1}", "The nearest is `sampling.max_new_tokens`."),
        ("lr: 1", "The nearest is `optimizer.lr`."),
        ("num_generations: 4", "The nearest is `batch.samples`."),
        ("optimizer: {lr:1e-5}", "with a space after the colon"),
        ("bogus:", "`bogus` is not a known key"),
        ("optimizer.lr: 1", "Nest its parts"),
        ("optimizer: sgd", "`optimizer` is sgd, but it should hold the keys name, lr"),
        ("optimizer: {lr: fast}", "`optimizer.lr` is fast, but it should be a valid number."),
        ("optimizer: {lr: nan}", "should be a finite number"),
        ("steps: 0", "`steps` is 0, but it should be greater than or equal to 1."),
        ("steps: 1\nepochs: 1", "steps and epochs are both set"),
        ("batch: {rows: 2, samples: 1, updates: 3}", "batch.updates is 3"),
        ("algorithm: orpo", "`algorithm` is orpo, but it should be 'grpo', 'ppo'"),
        ("seed: 1\nseed: 2", "line 5: `seed` is set twice"),
        ("loss:\n\tkl: 1", "line 5"),
        ("a: &a [*a]", "nests too deeply"),
        ("a: " + "[" * 101 + "]" * 101, "nests too deeply (over 100 levels)"),
        ("steps:\xa01\nseed: 1", "line 4 has a no-break space"),
        ("output: *.run", "a value starts with `*`. Put it in quotes."),
    ],
)
def test_a_recipe_error_names_the_file_and_the_mistake(load, extra, message):
    with pytest.raises(InputError, match=r"first\.yaml") as caught:
        load(LEAST + extra)
    assert message in str(caught.value)


def test_a_missing_required_key_is_named(load):
    with pytest.raises(InputError, match=r"`data\.train` is required"):
        load("model: a\nreward: b")


WORDS = st.sampled_from(
    ["model", "data", "train", "reward", "steps", "placement", "output", "~x", "1"]
)
NOISE = st.lists(WORDS | st.sampled_from([*".=:[]{},'\n &*!", ": ", "!!int ", "!!set "])).map(
    "".join
)


@hypothesis.settings(
    derandomize=True,
    deadline=None,
    max_examples=400,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(NOISE, WORDS, NOISE)
def test_any_text_is_a_recipe_or_an_input_error(load, text, key, value):
    for arguments in ([text], [LEAST + text], [LEAST, text], [LEAST, f"{key}={value}"]):
        try:
            recipe = load(*arguments)
        except InputError:
            continue
        assert recipe.output.is_absolute()
