"""Rows hold images in many forms, within limits, and no image is dropped."""

import gc
import json
import pickle
import random
import struct
import tracemalloc
import zlib

import datasets
import PIL.Image
import pytest

import tiny
import vision
from rollmesh.config.data import DataConfig
from rollmesh.config.objects import InMemoryRows
from rollmesh.config.recipe import Settings
from rollmesh.data.examples import ExampleDataset
from rollmesh.data.images.tokens import write_processor_options
from rollmesh.data.prompts import PromptDataset
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.distributed.image_processor import Processor
from rollmesh.errors import InputError
from rollmesh.models.pretrained import Pretrained
from rollmesh.system import image_files
from vision import draw, say, to_bytes, to_url

IMAGE = draw(0)
SLOT = {"type": "image"}
TEXT = {"type": "text", "text": "what"}


def ask(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return vision.Seeing("qwen3_vl", tmp_path_factory.mktemp("model"))


@pytest.fixture
def load(seeing, tmp_path):
    IMAGE.save(tmp_path / "a.png")

    def load_rows(rows, *, model=seeing.folder, algorithm=None, columns=(), limit=200, **images):
        """Rows that JSON can hold go through a file, and others are read from memory."""
        source = rows if isinstance(rows, str) else str(tmp_path / "rows.jsonl")
        try:
            if not isinstance(rows, str):
                (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        except TypeError:
            source = InMemoryRows("rows", rows)
        tokenizer = Tokenizer(Pretrained(str(model)), Settings(model=str(model), images=images))
        arguments = [source], "train", DataConfig(columns=dict(columns)), tokenizer, limit
        return ExampleDataset(*arguments, algorithm) if algorithm else PromptDataset(*arguments)

    return load_rows


def assert_shows(data, seeing, *parts):
    (row,) = data.rows
    assert data.encode([row]) == seeing.encode([say("user", *parts)])["input_ids"].tolist()
    pixels = [image_files.decode(image.read()).tobytes() for image in row.images]
    assert pixels == [part.tobytes() for part in parts if not isinstance(part, str)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "what", "image": "a.png"},
        {"prompt": "what", "Images": '["a.png"]'},
        {"prompt": "what", "image": IMAGE},
        {"prompt": "what", "images": [to_bytes(IMAGE)]},
        {"prompt": ask(SLOT, TEXT), "images": [to_url(IMAGE)]},
        {"prompt": [{"role": "user", "content": "<image>what"}], "images": [{"image": "a.png"}]},
        {"prompt": ask(SLOT | {"image": IMAGE}, TEXT)},
        {"prompt": ask(SLOT | {"path": "a.png"}, TEXT), "image": None},
        {"prompt": ask(SLOT | {"url": "a.png"}, TEXT), "image": "a.png"},
        {"prompt": json.dumps(ask({"type": "input_image", "image_url": to_url(IMAGE)}, TEXT))},
    ],
)
def test_each_form_of_an_image_gives_the_same_prompt(load, seeing, row):
    assert_shows(load([row]), seeing, IMAGE, "what")


def test_images_of_datasets_are_read_from_memory_and_from_parquet(load, seeing, tmp_path):
    other = draw(1, (16, 32))
    rows = datasets.Dataset.from_list([{"prompt": ask(SLOT, TEXT, SLOT), "images": [IMAGE, other]}])
    rows.to_parquet(tmp_path / "rows.parquet")
    assert_shows(load(str(tmp_path / "rows.parquet")), seeing, IMAGE, "what", other)
    assert_shows(load(rows), seeing, IMAGE, "what", other)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_is_turned_upright(load, kind):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    (row,) = load([{"prompt": "what", "image": to_bytes(IMAGE, kind, exif=exif)}]).rows
    assert row.images[0].size == image_files.decode(row.images[0].read()).size == (16, 24)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK"])
def test_a_pil_image_reaches_the_processor_with_its_own_pixels(load, seeing, mode):
    image = IMAGE.quantize() if mode == "P" else draw(3, mode=mode)
    (row,) = load([{"prompt": "what", "image": image}]).rows
    ours, theirs = (
        seeing.encode([say("user", each)])["pixel_values"]
        for each in (image_files.decode(row.images[0].read()), image)
    )
    assert ours.equal(theirs)


def claim_size(width, height):
    """Returns a small PNG file whose header has this size, so decoding it would fail."""
    file = to_bytes(IMAGE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"image": claim_size(9000, 9000)}, {}, "9,000 x 9,000 pixels.*`images.max_pixels`"),
        ({"image": claim_size(10**5, 10**5)}, {}, "more pixels than the limit"),
        ({"image": IMAGE}, {"max_pixels": 100}, "24 x 16 pixels"),
        ({"image": "a.png"}, {"max_mib": 1e-4}, "a.png takes over.*`images.max_mib`"),
        ({"image": to_url(IMAGE)}, {"max_mib": 1e-4}, "image 1 takes over"),
        ({"images": ["a.png"] * 3}, {"max_count": 2}, "over 2 images"),
        ({"image": "b.png"}, {}, "b.png cannot be read"),
        ({"image": "."}, {}, "not a regular file"),
        ({"image": "rows.jsonl"}, {}, "is no PNG"),
        ({"image": to_bytes(IMAGE)[:200]}, {}, "is damaged"),
        ({"image": to_bytes(IMAGE, "JPEG")[:-40]}, {}, "is damaged"),
        ({"image": "data:image/png,abc"}, {}, "no data URL in base64"),
        ({"image": "https://example.invalid/a.png"}, {}, "none is fetched"),
        ({"image": 3}, {}, "is no path"),
        ({"image": {"image": "a.png", "max_pixels": 64}}, {}, "has `max_pixels`"),
        ({"image": draw(0, (1, 300))}, {}, "processor refuses an image of 1 x 300"),
        ({"image": "a.png", "prompt": "<image> or <image>"}, {}, "places for 2 images"),
        ({"images": [], "prompt": ask({"text": "<image>"})}, {}, "places for 1 images"),
        ({"image": "a.png", "prompt": "<|image_pad|>"}, {}, "stands for an image"),
        ({"prompt": ask(SLOT, TEXT)}, {}, "holds no image"),
        ({"image": "a.png", "images": [to_url(draw(1))]}, {}, "`image` and `images` differ"),
        ({"image": "a.png"}, {"processor": {"patch_sise": 2}}, "nearest is `patch_size`"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(load, row, settings, message):
    with pytest.raises(InputError, match=rf"(rows.jsonl, line 2|rows, index 1): .*{message}"):
        load([{"prompt": "fine"}, {"prompt": "what"} | row], **settings)


def test_a_text_model_leaves_an_images_name_to_the_rewards(load, tmp_path):
    tiny.make_model("llama").save_pretrained(text_model := tmp_path / "text")
    tiny.make_tokenizer().save_pretrained(text_model)
    row = {"prompt": "what", "image": "https://example.invalid/a.jpg"}
    data = load([row, row], model=text_model)
    assert data.rows[0].values == row
    (warning,) = data.image_warnings
    assert "not shown the images in `image`" in warning
    assert not load([row | {"image": "python:3.12"}], model=text_model).image_warnings
    assert load([{"prompt": "what", "mask": [IMAGE]}], model=text_model).image_warnings

    for change in ({"prompt": "<image>what"}, {"image": ["a.png"]}, {"image": IMAGE}):
        with pytest.raises(InputError, match=r"only\s+text.*`data.columns.images: false`"):
            load([row | change], model=text_model)
        assert not load([row | change], model=text_model, columns={"images": False}).image_warnings
    with pytest.raises(InputError, match=r"has an image.*reads only text"):
        load([{"prompt": ask(SLOT | {"path": "a.png"})}], model=text_model)


def test_a_text_run_with_an_images_url_warns_once(project, capsys):
    (project.path / "held.jsonl").write_text('{"prompt": "b", "image": "b.jpg"}')
    project.set_rows([{"prompt": "a", "image": "https://example.invalid/a.jpg"}])
    project.set_reward("def score(image, **_):\n    return [len(each) for each in image]")
    run = project.train(f"data.eval={project.path / 'held.jsonl'}", "steps=1")
    assert 29 in {sample["reward"] for sample in run.samples}
    assert capsys.readouterr().err.count("not shown the images in `image`") == 1


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "what", "image": "python:3.11"},
        {"prompt": "<image>what", "image_path": "a.png"},
        {"prompt": ask({"text": "<image>what"}), "pictures": [IMAGE]},
    ],
)
def test_a_vision_model_takes_a_doubtful_row_as_text_only_if_told_to(load, row):
    with pytest.raises(InputError, match=r"`data\.columns\.images: false`"):
        load([row])
    data = load([row], columns={"images": False})
    assert not data.rows[0].images
    assert not data.image_warnings


def test_images_in_other_columns_are_reported_and_reach_rewards_as_pil_images(load):
    sound = {"bytes": b"RIFF0000WAVE", "path": "a.wav"}
    row = {"prompt": "what", "image": IMAGE, "mask": draw(1), "pictures": [draw(2)] * 2}
    data = load(datasets.Dataset.from_list([row | {"sound": sound}]), max_count=1)
    assert [each.split("`")[1] for each in data.image_warnings] == ["mask", "pictures"]
    assert "PNG" not in repr(data.rows[0].values)
    sent = pickle.loads(pickle.dumps(data.rows[0].values))
    assert (sent["mask"].tobytes(), sent["sound"]) == (draw(1).tobytes(), sound)
    assert sent["pictures"][1].tobytes() == draw(2).tobytes()
    for value in ("a.png", ["a.png"], to_bytes(IMAGE)):
        assert "`file`" in load([{"prompt": "what", "file": value}]).image_warnings[0]
    assert not load([{"prompt": "what", "image": "a.png", "file": "a.png"}]).image_warnings


def test_only_the_parts_of_a_chats_content_are_images(load):
    part = {"type": "image", "url": "https://example.invalid/a"}
    text = json.dumps([part])
    call = {"name": "show", "arguments": {"what": part}}
    chat = [*ask({"text": text}), {"role": "assistant", "tool_calls": [call]}, *ask(TEXT)]
    for row in (
        {"prompt": text, "answer": text},
        {"prompt": chat, "info": {"blocks": [part]}, "log": ask(part)},
    ):
        (read,) = load([row]).rows
        assert read.values == row
        assert not read.images
    row = {"task": {"chat": json.dumps(ask(SLOT | {"path": "a.png"}), indent=1)}}
    assert load([row], columns={"prompt": "task.chat"}).rows[0].images


@pytest.mark.parametrize(
    ("model_type", "options", "most_runs"),
    [
        ("qwen3_vl", {}, 1),
        ("idefics3", {"size": {"longest_edge": 27}}, 3),
        ("smolvlm", {"do_image_splitting": False}, 1),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}, 4),
    ],
)
def test_many_sizes_get_the_processors_tokens_from_a_few_of_its_runs(
    tmp_path, monkeypatch, model_type, options, most_runs
):
    vision.Seeing(model_type, tmp_path)
    settings = Settings(model=str(tmp_path), images={"processor": options})
    tokens = Tokenizer(Pretrained(str(tmp_path)), settings).images
    runs, run = [], Processor.__call__
    monkeypatch.setattr(Processor, "__call__", lambda *a, **k: runs.append(1) or run(*a, **k))
    draws = random.Random(0)
    sizes = [(draws.randint(1, 90), draws.randint(1, 90)) for _ in range(60)]
    layouts = list(map(tokens.lay_out, sizes))
    assert len(runs) <= most_runs
    assert layouts == list(map(tokens._run_processor, sizes))

    write_processor_options(tmp_path, options)
    saved = Tokenizer(Pretrained(str(tmp_path))).images
    assert layouts == list(map(saved.lay_out, sizes))


def test_only_an_image_that_needs_more_than_is_reserved_is_scaled_down(seeing):
    tokens = Tokenizer(Pretrained(str(seeing.folder))).images
    sizes = [(64, 32), (900, 450), (40, 40), (25, 83), (8, 8)]
    layouts = list(map(tokens.lay_out, sizes))
    tokens.limit(2048)  # the most pixels that the processor keeps
    assert list(map(tokens.lay_out, sizes)) == layouts
    reserved = tokens.limit(1000).patches
    assert max(tokens.lay_out(size).patches for size in sizes) <= reserved < layouts[2].patches


def test_no_image_is_dropped(load):
    with pytest.raises(InputError, match="only a chat can show"):
        load([{"text": "a cat", "image": "a.png"}], algorithm="sft")
    with pytest.raises(InputError, match="only text is read"):
        load([{"messages": [say("user", "draw"), say("assistant", IMAGE)]}], algorithm="sft")
    pair = {
        name: [say("user", draw(seed)), say("assistant", name)]
        for seed, name in enumerate(("chosen", "rejected"))
    }
    with pytest.raises(InputError, match="different images"):
        load([pair], algorithm="dpo")

    rows = [{"prompt": "what", "photo": IMAGE}]
    assert "not shown the images in `photo`" in load(rows).image_warnings[0]
    assert load(rows, columns={"images": "photo"}).rows[0].images
    with pytest.raises(InputError, match="has no column `foto`"):
        load(rows, columns={"images": "foto"})


def test_truncation_removes_a_whole_image_with_the_turn_after_it(load):
    turn = [say("user", IMAGE), say("assistant", "a")]
    for limit, count in ((200, 2), (36, 1)):  # The 36th token lies inside the second image.
        (row,) = load([{"messages": turn * 2}], algorithm="sft", limit=limit).rows
        assert len(row.groups[0].prompt.images) == count
    assert row.groups[0].samples[0].tokens[-1] == tiny.KNOWN_IDS


def test_a_file_that_changes_during_a_run_is_an_error(load, tmp_path):
    (row,) = load([{"prompt": "what", "image": "a.png"}]).rows
    draw(1).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png has changed"):
        row.images[0].read()


def test_rows_do_not_hold_their_pixels(load):
    load([{"prompt": "what", "image": "a.png"}])  # The first call imports modules.
    rows = [{"prompt": vision.with_urls([say("user", draw(n, (256, 256)))])} for n in range(30)]
    tracemalloc.start()
    data = load(rows)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 30 * 256 * 256 * 3 / 10
    assert (
        image_files.decode(data.rows[17].images[0].read()).tobytes()
        == draw(17, (256, 256)).tobytes()
    )
