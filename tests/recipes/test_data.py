import io
import json
import shutil

import pytest
from PIL import Image

from fused_peft.recipes import data
from fused_peft.recipes.examples import Example, hash_examples
from fused_peft.recipes.readers import parquet, tables
from tests.recipes.fixtures import read_class_splits, write_color_images, write_parquet_shard

CLASSES = ["blue sky", "green", "red"]


def read_question_splits(*arguments, **options):
    return data.read_splits("vqa", data.DataSource(*arguments, **options))


def count_split_sizes(splits):
    return len(splits.train), len(splits.test), len(splits.load_validation())


def summarize_examples(examples):
    return [(example.source.name, example.question, example.answer) for example in examples]


def test_class_directories_ignore_system_files(tmp_path, caplog):
    write_color_images(tmp_path, 5)
    (tmp_path / "red").rename(tmp_path / "cafe\u0301")
    (tmp_path / "green/0.png").rename(tmp_path / "green/é 0.PNG")
    (tmp_path / "green/more").mkdir()
    (tmp_path / "green/1.png").rename(tmp_path / "green/more/1.png")
    for directory in ("__MACOSX", ".ipynb_checkpoints", "green/.thumbnails"):
        shutil.copytree(tmp_path / "blue sky", tmp_path / directory)
    for name in (".DS_Store", "README.md", "green/._2.png", "green/Thumbs.db", "green/phone.heic"):
        (tmp_path / name).write_bytes(b"\0")
    splits = read_class_splits(tmp_path)
    assert splits.classes == ["blue sky", "café", "green"]
    assert sorted(example.answer for example in splits.test) == splits.classes
    assert len({example.source for example in splits.train + splits.test}) == 15
    assert "Skipped 1 file(s)" in caplog.text and "phone.heic" in caplog.text


@pytest.mark.parametrize(
    ("directories", "sizes"),
    [
        ({"train": 5, "test": 2}, (15, 6, 0)),
        ({"Train": 5, "Val": 1}, (15, 3, 0)),
        ({"train": 5, "valid": 1, "test": 2}, (15, 6, 3)),
        ({"train": 5}, (12, 3, 0)),
        ({"training_set": 5, "test_set": 2}, (15, 6, 0)),
        ({"TrainData": 5, "Validation Images": 1, "testset": 2}, (15, 6, 3)),
        ({"train2017": 5, "val2017": 2}, (15, 6, 0)),
        ({"seg_train/seg_train": 5, "seg_test/seg_test": 2, "seg_pred": 1}, (15, 6, 0)),
        ({"archive/data/train/images": 5, "archive/data/eval/images": 2}, (15, 6, 0)),
        ({"archive/photos": 5}, (12, 3, 0)),
    ],
)
def test_split_directory_names(tmp_path, directories, sizes):
    for name, count in directories.items():
        write_color_images(tmp_path / name, count)
    splits = read_class_splits(tmp_path)
    assert count_split_sizes(splits) == sizes
    assert splits.classes == CLASSES


def test_class_named_train_is_not_a_split(tmp_path):
    (write_color_images(tmp_path, 2) / "red").rename(tmp_path / "train")
    assert read_class_splits(tmp_path).classes == ["blue sky", "green", "train"]
    (tmp_path / "green").rename(tmp_path / "test tube")
    assert read_class_splits(tmp_path).classes == ["blue sky", "test tube", "train"]


def test_split_directories_inside_class_directories(tmp_path):
    for split, count in (("train", 5), ("test", 2)):
        for directory in write_color_images(tmp_path / split, count).iterdir():
            shutil.copytree(directory, tmp_path / "data" / directory.name / split)
    splits = read_class_splits(tmp_path / "data")
    assert (count_split_sizes(splits), splits.classes) == ((15, 6, 0), CLASSES)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["apprentissage", "essai"], "apprentissage is a class or a split"),
        (["train", "unseen"], "train is a class or a split"),
        (["train_a", "train_b", "test"], "train_a and .*train_b could each be the train split"),
        (["cars/train", "cars/test", "pets/train", "pets/test"], "several data sets"),
        (["val", "test"], "no labeled training split"),
    ],
)
def test_ambiguous_layout_requires_explicit_splits(tmp_path, directories, message):
    for name in directories:
        write_color_images(tmp_path / name, 2)
    with pytest.raises(ValueError, match=message):
        read_class_splits(tmp_path)
    assert count_split_sizes(read_class_splits(tmp_path / directories[0], tmp_path / directories[1])) == (6, 6, 0)


def test_unlabeled_splits_are_not_read_as_classes(tmp_path):
    write_color_images(tmp_path, 2)
    (tmp_path / "red").rename(tmp_path / "train")
    (tmp_path / "green").rename(tmp_path / "test1")
    with pytest.raises(ValueError, match="train has no class directories"):
        read_class_splits(tmp_path)


def test_errors_in_an_unused_split_are_not_raised(tmp_path):
    for name, count in {"train": 5, "val": 1, "test": 2}.items():
        write_color_images(tmp_path / name, count)
    (tmp_path / "val/empty").mkdir()
    (tmp_path / "val/red/loop").symlink_to(".")
    assert len(read_class_splits(tmp_path).test) == 6
    (tmp_path / "train/empty").mkdir()
    assert len(data.read_test_split("classify", data.DataSource(tmp_path), CLASSES)) == 6


def test_validation_split_replaces_an_unlabeled_test_split(tmp_path):
    write_color_images(tmp_path / "train", 5)
    shutil.copytree(write_color_images(tmp_path / "val", 1) / "red", tmp_path / "test")
    assert count_split_sizes(read_class_splits(tmp_path)) == (15, 3, 0)


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("red/link", ".", "link points to its own ancestor"),
        ("red/link", "../..", "link points to its own ancestor"),
        ("red/link", "../green", "link and .*green are the same directory"),
        ("link", "green", "link and .*green are the same directory"),
        ("link", "unmounted", "link is broken"),
        ("red/link", "link", "link is broken"),
    ],
)
def test_duplicate_or_broken_symlink_is_rejected(tmp_path, link, target, message):
    (write_color_images(tmp_path / "data", 2) / link).symlink_to(target)
    with pytest.raises(ValueError, match=message):
        read_class_splits(tmp_path / "data")


def test_external_symlinks_are_followed(tmp_path):
    (write_color_images(tmp_path / "data", 5) / "red").rename(tmp_path / "elsewhere")
    (tmp_path / "data/red").symlink_to(tmp_path / "elsewhere")
    assert count_split_sizes(read_class_splits(tmp_path / "data")) == (12, 3, 0)


def test_invalid_directories_are_named_in_the_error(tmp_path):
    write_color_images(tmp_path / "train", 1)
    (write_color_images(tmp_path / "test", 1) / "red").rename(tmp_path / "test/rde")
    with pytest.raises(ValueError, match="no class 'rde'"):
        read_class_splits(tmp_path)
    with pytest.raises(ValueError, match="no class directories"):
        read_class_splits(tmp_path / "train/red")
    (tmp_path / "train/empty").mkdir()
    with pytest.raises(ValueError, match="empty holds no image"):
        read_class_splits(tmp_path)


def test_vtab_lists_with_windows_encoding_and_paths(tmp_path):
    (tmp_path / tables.VTAB_TRAIN).write_bytes("\ufeffim\\a é.png 10\r\n\r\n im/b.png\t02 \r\n".encode())
    (tmp_path / tables.VTAB_TEST).write_text('"im/c 1.png" 9')
    splits = read_class_splits(tmp_path)
    assert [example.source for example in splits.train] == [tmp_path / "im/a é.png", tmp_path / "im/b.png"]
    assert summarize_examples(splits.test) == [("c 1.png", "", "9")]
    assert splits.classes == ["2", "9", "10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a.png 1\n\nb.png\n", r"list.txt:3: expected an image's path"),
        (b"a.png -1\n", r"list.txt:1: expected"),
        (b"a.png 1\n\xe9.png 1\n", r"list.txt:2: not UTF-8"),
        (b"\n", r"list.txt is empty"),
        (b"a.png 1\nmissing.png 1\n", r"list.txt:2: cannot read the image .*missing.png: No such file"),
        (b"cut.png 1\n", r"list.txt:1: cannot read the image .*cut.png"),
    ],
)
def test_invalid_list_entry_is_reported_by_line(tmp_path, text, message):
    Image.effect_noise((32, 32), 50).save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:300])
    (tmp_path / "list.txt").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        hash_examples(tables.read_vtab_list(tmp_path / "list.txt"))


def test_json_lines_with_bom_crlf_and_numbers(tmp_path):
    file = tmp_path / "q.jsonl"
    text = '\ufeff{"image": "a é.png", "question": "Wie\u2028viel? ", "answer": 1.50, "id": null}\r\n\r\n'
    file.write_bytes(text.encode())
    assert summarize_examples(read_question_splits(file, file).train) == [("a é.png", "Wie\u2028viel?", "1.50")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[", "not valid JSON"),
        ("1", "expected a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"conversations": [{"from": "human", "value": "q"}]}', "followed by its answer"),
        ('{"conversations": [{"from": "gpt", "value": "q"}, {"from": "gpt", "value": "a"}]}', "message 1"),
        ('{"conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "a"}]}', "has no"),
        ('{"video": "a.mp4", "conversations": []}', 'has "video"'),
        ('{"image": "a", "audios": ["a.wav"], "question": "q", "answer": "a"}', 'has "audios"'),
        ('{"conversations": [{"from": "human", "value": "<video>"}, {"from": "gpt", "value": "a"}]}', "<video>"),
        ('{"image": "a", "question": "q", "answer": "a", "split": "restval"}', "as the split"),
        ('{"image": ["a", "b"], "conversations": []}', "one image"),
        ('{"image": "a", "question": "q"}', '"answer" is text'),
        ('{"image": "a", "question": "q", "answer": ["x", "y"]}', '"answer" is text'),
        ('{"image": "a", "question": " ", "answer": "x"}', '"question" is text'),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_json_record_is_reported_by_line(tmp_path, line, message):
    (tmp_path / "q.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match=f"q.jsonl:2: .*{message}"):
        read_question_splits(tmp_path / "q.jsonl")


def test_no_image_is_both_trained_and_tested_on(tmp_path):
    records = [{"image": f"{i % 10}.png", "question": f"q{i}", "answer": "a"} for i in range(30)]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, records)))
    splits = read_question_splits(tmp_path / "q.jsonl")
    assert (len(splits.train), len(splits.test)) == (24, 6)
    assert not {example.source for example in splits.train} & {example.source for example in splits.test}


def test_digit_questions_match_the_labels():
    digits, questions = read_class_splits(None), read_question_splits(None)
    assert (len(digits.train), len(digits.test)) == (1442, 355)
    for digit, example in zip(digits.test, questions.test, strict=True):
        parity = "Yes" if digit.answer in "02468" else "No"
        assert example.answer == (parity if "even" in example.question else digit.answer)
        assert example.source == digit.source


def test_llava_conversation_format(tmp_path):
    def build_messages(*texts):
        return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]

    records = [
        {"id": 1, "image": "coco/a.jpg", "conversations": build_messages("<image>\nWhat?", "A bus", "How many?", 2)},
        {"image": ["b.jpg"], "conversations": build_messages("Where?\n<image>", "Here")},
        {"conversations": build_messages("Hello", "Hi")},
    ]
    (file := tmp_path / "llava.json").write_text(json.dumps(records, indent=2))
    assert [(e.source, e.texts) for e in read_question_splits(file, file, tmp_path / "images").train] == [
        (tmp_path / "images/coco/a.jpg", ["What?", "A bus", "How many?", "2"]),
        (tmp_path / "images/b.jpg", ["Where?", "Here"]),
        (None, ["Hello", "Hi"]),
    ]
    assert count_split_sizes(read_question_splits(file)) == (2, 1, 0)


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nim/a.png,NA\n"im/b, c.JPG",007\n',
        "\ufeffFile name;Class\r\nim\\a.png;NA\r\nim\\b, c.JPG;007\r\n;\r\n",
        "sep=;\nMy photos;;\n;;\nBild;Art;\nim/a.png;NA;\n;;\nim/b, c.JPG;007;",
        "\tLabel\tnotes\timage\n0\t NA \tblurred; dark\tim/a.png\n1\t007\t\tim/b, c.JPG\n",
        'im/a.png, NA\r"im/b, c.JPG", "007"\r',
        'old name,label,path,note\nx.png,NA,im/a.png,"two\nlines"\ny.png,007,"im/b, c.JPG"\n',
    ],
)
def test_csv_dialects(tmp_path, text):
    (file := tmp_path / "labels.csv").write_bytes(text.encode())
    actual = [(example.source, example.answer) for example in read_class_splits(file, file).train]
    assert actual == [(tmp_path / "im/a.png", "NA"), (tmp_path / "im/b, c.JPG", "007")]


def test_csv_split_column_and_explicit_label_column(tmp_path):
    rows = ["file,breed,age,split", "a.png,pug,1,Training", "b.png,pug,2,train", "c.png,pug,2,val", "d.png,pug,1,TEST"]
    (file := tmp_path / "labels.csv").write_text("\n".join(rows))
    splits = read_class_splits(file, image_folder=tmp_path / "im", label_column="Age")
    assert (count_split_sizes(splits), splits.classes, splits.test[0].source) == (
        (2, 1, 1),
        ["1", "2"],
        tmp_path / "im/d.png",
    )
    with pytest.raises(ValueError, match=r"breed.*--label-column"):
        read_class_splits(file)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("b.png,,train", ":3: expected an image's path and a label"),
        ("Total,1", ":3: expected an image's path and a label"),
        ("b.png,dog,train,small", ":3: expected 3 cells"),
        ("b.png,dog,later", ":3: expected train, validation or test"),
        ("b.png,Cat,train", ":3: are 'Cat' and 'cat' one class"),
        ("b.png,1,train\nc.png,1.0,train", ":4: are '1.0' and '1' one class"),
        ('b.png,"dog,train\nc.png,dog,train', "unmatched quotation mark"),
        ("a.png,dog,train", ":3: the label 'dog' conflicts with 'cat' at .*:2"),
        ("b.png,dog,test", ":3: the training images have no class 'dog'"),
    ],
)
def test_invalid_csv_row_is_reported_by_line(tmp_path, rows, message):
    (tmp_path / "labels.csv").write_text(f"path,label,split\na.png,cat,train\n{rows}")
    with pytest.raises(ValueError, match=message):
        read_class_splits(tmp_path / "labels.csv")


@pytest.mark.parametrize("header", ["path,label", "Bild,Art"])
@pytest.mark.parametrize("row", ["a.png,", "a.heic,cat", ",cat"])
def test_invalid_first_row_is_not_skipped_as_a_title(tmp_path, header, row):
    (tmp_path / "labels.csv").write_text(f"{header}\n{row}\nb.png,dog")
    with pytest.raises(ValueError, match=":2: expected an image's path and a label"):
        read_class_splits(tmp_path / "labels.csv")


@pytest.mark.parametrize(
    "name",
    [
        "data/{}-0000{}-of-00002.parquet",
        "data/{0}-0000{1}-of-00002-a{1}fe{1}.parquet",
        "plain_text/{}/000{}.parquet",
        "data/beans-{}-{}.parquet",
        "{}-part{}/0000.parquet",
    ],
)
def test_parquet_hub_layouts(tmp_path, name):
    shards = {("train", 0): [0, 1], ("train", 1): [1], ("validation", 0): [1, 0], ("test", 0): [-1]}
    for key, labels in shards.items():
        write_parquet_shard(tmp_path / name.format(*key), labels)
    splits = read_class_splits(tmp_path)
    actual = [(example.answer, example.load_image().getpixel((0, 0))[0]) for example in splits.train]
    assert actual == [("cat", 0), ("dog", 100), ("dog", 100)]
    assert [example.answer for example in splits.test] == ["dog", "cat"]


def test_questions_in_parquet(tmp_path):
    write_parquet_shard(tmp_path / "a.parquet", [0, 1, 0, 1], question=list("abcd"), answer=[1, 2, 1, 2])
    splits = read_question_splits(tmp_path / "a.parquet")
    assert sorted([e.texts for e in split] for split in (splits.train, splits.test)) == [
        [["a", "1"], ["c", "1"]],
        [["b", "2"], ["d", "2"]],
    ]


def test_invalid_parquet_is_rejected(tmp_path, monkeypatch):
    write_parquet_shard(tmp_path / "full/train-0.parquet", [0, 2])
    (tmp_path / "small").mkdir()
    (tmp_path / "small/train-0.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    for directory, message in {
        "": "different data sets",
        "full": "row 2: expected .* a label, got .* and 2",
        "small": "as Parquet",
    }.items():
        with pytest.raises(ValueError, match=message):
            read_class_splits(tmp_path / directory)
    for name in ("train-0", "train_extra-0", "test-0"):
        write_parquet_shard(tmp_path / f"mixed/{name}.parquet", [0, 1])
    with pytest.raises(ValueError, match=r"train_extra.* different data sets"):
        read_class_splits(tmp_path / "mixed")
    monkeypatch.setattr(parquet, "MAX_SPLIT_BYTES", 10)
    with pytest.raises(ValueError, match="write it out as image files"):
        read_class_splits(tmp_path / "full")


def test_image_key_depends_on_pixels_and_shape_only():
    def build_example(size, kind):
        Image.new("RGB", size, "red").save(content := io.BytesIO(), kind)
        return Example(content.getvalue())

    first, same, transposed = hash_examples(
        [build_example((2, 3), "png"), build_example((2, 3), "bmp"), build_example((3, 2), "png")]
    ).keys
    assert first == same != transposed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mask_path,image_name,label\nm.png,a.png,cat", r"\['mask_path', 'image_name'\] holds the images"),
        ("path,image,label\nm.png,a.png,cat", r"\['path', 'image'\] holds the images"),
        ("path,label,class\na.png,1,cat", r"\['label', 'class'\] holds the labels"),
        ("path,label_1,label_2\na.png,1,cat", "holds the labels"),
        ("path,label,old,new\na.png,cat,train,test\nb.png,cat,val,train", r"\['old', 'new'\] holds the split"),
        ("path,label,fold\na.png,cat,train\nb.png,cat,test\nc.png,cat,extra", ":4: expected train, validation or test"),
        ("path,label,is_valid\na.png,cat,True", ":2: expected train, validation or test"),
        ("filename,class,xmin,ymin,xmax,ymax\na.png,cat,0,0,8,8", "object detection"),
        ("a.jpe,owl\nb.png,cat", r":1: expected an image's path and a label, got 'a.jpe'"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, text, message):
    (path := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_class_splits(path)


@pytest.mark.parametrize(
    ("text", "label_column"),
    [
        ("mask,image,class,label_2\nm.png,a.png,cat,indoor", None),
        ("filename,class,xmin\na.png,cat,0", "class"),
        ("path,label,class\na.png,1,cat", "class"),
    ],
)
def test_titles_select_the_columns(tmp_path, text, label_column):
    (path := tmp_path / "labels.csv").write_text(text)
    assert summarize_examples(read_class_splits(path, path, label_column=label_column).train) == [("a.png", "", "cat")]


@pytest.mark.parametrize("name", ["usage.csv", "headerless.csv", "data.parquet", "train-0.parquet", "questions.json"])
def test_rows_marked_test_or_validation_are_not_trained_on(tmp_path, name):
    path, values = tmp_path / name, ["Training", "train", "PrivateTest", "val"]
    if path.suffix == ".csv":
        rows = [f"{index}.png,cat,{value}" for index, value in enumerate(values)]
        path.write_text("\n".join(["file,animal,usage"] * (name == "usage.csv") + rows))
    elif path.suffix == ".parquet":
        write_parquet_shard(path, [0] * 4, fold=values)
    else:
        path.write_text(
            json.dumps([{"image": value, "question": "q", "answer": "a", "split": value} for value in values])
        )
    read_splits = read_question_splits if path.suffix == ".json" else read_class_splits
    assert count_split_sizes(read_splits(tmp_path if name.startswith("train") else path)) == (2, 1, 1)


def test_parquet_test_rows_are_not_trained_on(tmp_path):
    write_parquet_shard(tmp_path / "beans-test.parquet", [0])
    with pytest.raises(ValueError, match="no labeled training split"):
        read_class_splits(tmp_path)
    write_parquet_shard(tmp_path / "beans-train.parquet", [0, 1, 1], split=["train", "train", "val"])
    assert count_split_sizes(read_class_splits(tmp_path)) == (2, 1, 0)


@pytest.mark.parametrize(
    ("name", "message"), [("Test", "a class or a split"), ("red/val", "among the training images")]
)
def test_test_directory_among_classes_is_rejected(tmp_path, name, message):
    shutil.copytree(write_color_images(tmp_path, 2) / "green", tmp_path / name)
    with pytest.raises(ValueError, match=message):
        read_class_splits(tmp_path)
