import csv
import pickle
import tarfile

import numpy as np
import pytest
from PIL import Image

from cocolab.errors import Error, FormatError, InputError
from cocolab.zoo import load_dataset
from cocolab.zoo.data import classes, listings


def shade(picture):
    return picture.getpixel((0, 0))[0]


def read(source, *split, **options):
    return list(load_dataset(source, *split, transform=shade, **options))


@pytest.fixture
def folder(tmp_path):
    """Makes pictures under the given names, each with its place among them as its shade."""

    def make(*names, table=None):
        for place, name in enumerate(names):
            path = tmp_path / "data" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), place).save(path, "PNG")
        if table is not None:
            (tmp_path / "data/labels.csv").write_bytes(table)
        return tmp_path / "data"

    return make


def packed(folder, name, inner="data"):
    path = folder.with_name(name)
    with tarfile.open(path, "w:gz" if name.endswith("gz") else "w") as archive:
        archive.add(folder, inner)
    return path


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["dog/a.png", "cat/deep/b.PNG"], [(1, 0), (0, 1)]),
        (["10/a.png", "02/a.png"], [(1, 2), (0, 10)]),
        (["7/a.png", "2/a.png"], [(1, 2), (0, 7)]),
        (["bullet_train/a.png", "cat/a.png", "test_tube/a.png"], [(0, 0), (1, 1), (2, 2)]),
        (["n01443537/a.png", "n15075141/a.png"], [(0, 1), (1, 999)]),
        (["bus/a.png", "train/a.png"], [(0, 0), (1, 1)]),
        (["b.JPG", "a.png", "._a.png", ".cache/c.png", "__MACOSX/a.png", "notes.txt"], [1, 0]),
    ],
)
def test_the_layout_gives_the_labels(folder, names, wanted):
    assert read(folder(*names)) == wanted


def test_classes_give_the_index_of_each_name(folder):
    path = folder("cat/a.png", "dog/a.png")
    assert load_dataset(path, transform=shade).sorted_classes == ("cat", "dog")
    assert read(path, classes=["dog", "emu", "cat"]) == [(0, 2), (1, 0)]
    assert read(path, classes={"cat": 281, "dog": 207}) == [(0, 281), (1, 207)]
    with pytest.raises(InputError, match="Did you mean 'dogs'"):
        read(path, classes=["cat", "dogs"])


def test_splits_are_sub_folders(folder):
    path = folder("train/0/a.png", "val/1/a.png")
    for source in (path, packed(path, "data.tar")):
        assert (read(source, "train"), read(source)) == ([(0, 0)], [(1, 1)])


def test_training_pictures_never_stand_in_for_a_test_split(folder):
    with pytest.raises(InputError, match="no test split"):
        read(folder("train/0/a.png"))


@pytest.mark.parametrize(
    ("train", "test", "beside"),
    [
        ("training_set", "test_set", []),
        ("Train", "test1", []),
        ("seg_train/seg_train", "seg_test/seg_test", ["seg_pred/a.png"]),
    ],
)
def test_splits_are_known_by_their_usual_names(folder, train, test, beside):
    names = [f"{part}/{kind}/a.png" for part in (train, test) for kind in ("cats", "dogs")]
    path = folder(*names, *beside)
    for source in (path, packed(path, "data.tar")):
        assert read(source, "train") == [(0, 0), (1, 1)]
        assert read(source, "test") == read(source) == [(2, 0), (3, 1)]


@pytest.mark.parametrize(
    "table",
    [
        b"file,label\ntrain/a.png,1\ntest/a.png,2",
        b"file,label,Split\ntrain/a.png,1,Train\ntest/a.png,2,test",
    ],
)
def test_a_table_may_hold_several_splits(folder, table):
    path = folder("train/a.png", "test/a.png", table=table)
    assert (read(path, "train"), read(path, "test")) == ([(0, 1)], [(1, 2)])


def test_undivided_data_is_one_split_only(folder, tmp_path):
    np.savez(tmp_path / "all.npz", np.ones((2, 3)))
    path = folder("a.png", "b.png")
    assert read(path) == read(path, "test") == [0, 1]
    for source in (path, packed(path, "data.tar"), tmp_path / "all.npz"):
        for split in ("train", "val"):
            with pytest.raises(InputError, match="not divided"):
                load_dataset(source, split)
    path = path.rename(tmp_path / "my_train")
    assert read(path) == read(path, "train") == [0, 1]
    with pytest.raises(InputError, match="not divided"):
        read(path, "test")


def test_the_validation_split_is_not_also_the_test_split(folder):
    with pytest.raises(InputError, match=r"no test split\. It has: train, val"):
        read(folder("train/0/a.png", "val/1/a.png"), "test")


def test_numbered_folders_past_nine_need_their_order_stated(folder):
    path = folder(*(f"{number}/a.png" for number in range(12)))
    with pytest.raises(InputError, match="classes='sorted'"):
        read(path)
    assert dict(read(path, classes="numbers")) == {number: number for number in range(12)}
    assert list(dict(read(path, classes="sorted")).items())[1:5] == [
        (1, 1),
        (10, 2),
        (11, 3),
        (2, 4),
    ]


def test_a_label_is_one_class_however_it_is_typed(folder):
    table = b"file,label\na.png,cat\nb.png,Sea  Dog\nc.png,sea dog\nd.png,zebra"
    path = folder("a.png", "b.png", "c.png", "d.png", table=table)
    assert read(path) == [(0, 0), (1, 1), (2, 1), (3, 2)]
    assert read(path, classes=["Zebra", "sea dog", "cat"]) == [(0, 2), (1, 1), (2, 1), (3, 0)]
    stated = ["cat", "Sea Dog", "sea dog", "zebra"]
    assert read(path, classes=stated) == [(0, 0), (1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("u2", 4095), ("u2", 65535), ("i4", 255)]
)
def test_deep_pictures_keep_their_grey_levels_and_dark_ones_stay_dark(tmp_path, dtype, white):
    levels = np.arange(2, 256, 2)[None]
    for name, grey in {"a.tif": levels, "b.tif": levels * 0 + 1}.items():
        values = grey / 255 * white
        Image.fromarray((values if white == 1 else values.round()).astype(dtype)).save(
            tmp_path / name
        )
    bright, dark = load_dataset(tmp_path, transform=lambda picture: np.asarray(picture)[..., 0])
    assert np.array_equal(bright, levels)
    assert (dark == 1).all()


@pytest.mark.parametrize("value", [-500, 1e9, float("nan")])
def test_floats_that_are_no_grey_levels_are_refused(tmp_path, value):
    Image.new("F", (2, 2), value).save(tmp_path / "a.tif")
    with pytest.raises(FormatError, match=r"a\.tif.*not grey levels"):
        read(tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        "file,label\nin/é.png,7\nb.png,3\n".encode(),
        "Label; File \r\n7,0;in\\é.png\r\n;\r\n3;./b.png".encode("cp1252"),
        'My pictures\n\n,filename,class\n0,"in/e\u0301.png",7.0\n1, b.png, 3\n'.encode("utf-8-sig"),
        "file,label\nin/é.png,7.000e+00\nb.png,0.3E1".encode(),
        "file\tlabel\rin/é.png\t7\rb.png\t3\r".encode("utf-16"),
    ],
)
def test_tables_as_people_save_them(folder, table):
    assert read(folder("in/é.png", "b.png", "unlisted.png", table=table)) == [(0, 7), (1, 3)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"a.png,1", "names the columns"),
        (b"file,label\n", "no pictures"),
        (b"file,label\na.png,\n", "Line 2 .* no label"),
        (b"file,label\na.png,1\n../c.png,1", "Line 3 .* not there"),
        (b"file,label\na.png,1\nb.png,1.000", "Line 3 .* '1.000'"),
        (b"file,label,split\na.png,1,test\na.png,1,train", "Line 2 .* two splits"),
        (b"file,label,split\na.png,1,test\na.png,1,train\nb.png,1,tset", "Line 4 .* 'tset'"),
        (b"file,label\na.png,1\na.png,2", "second label"),
        (b"file,label\na.png,1\nb.png,n/a", "Line 3 .* 'n/a'"),
    ],
)
def test_a_faulty_table_is_refused_by_line(folder, table, message):
    with pytest.raises(FormatError, match=message):
        read(folder("a.png", "b.png", table=table))


@pytest.mark.parametrize(("name", "inner"), [("a.tar", "."), ("a.tar.gz", "data"), ("a.tar", "/")])
def test_a_tar_is_read_in_place_and_can_go_to_a_worker(folder, tmp_path, name, inner):
    path = packed(folder("x/a.png", "x/b.png", table=b"file,label\nx/b.png,5"), name, inner)
    before = set(tmp_path.rglob("*"))
    data = pickle.loads(pickle.dumps(load_dataset(path, transform=Image.Image.getextrema)))
    assert list(data) == [(((1, 1),) * 3, 5)]
    assert set(tmp_path.rglob("*")) == before


def test_a_hard_link_in_a_tar_is_a_picture_too(folder):
    path = folder("a.png")
    (path / "b.png").hardlink_to(path / "a.png")
    assert read(packed(path, "a.tar")) == [0, 0]


def test_a_name_is_looked_for_under_the_data_folder(folder, tmp_path, monkeypatch):
    (tmp_path / "pets").mkdir()
    packed(folder("3/a.png", "4/a.png"), "pets.tar").rename(tmp_path / "pets/pets.tar")
    with pytest.raises(Error, match="COCOLAB_DATA"):
        read("pets")
    monkeypatch.setenv("COCOLAB_DATA", str(tmp_path))
    assert read("pets") == [(0, 3), (1, 4)]


def test_a_cut_off_tar_is_refused(folder):
    path = packed(folder("a.png", "b.png"), "a.tar.gz")
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(FormatError, match="cut off"):
        read(path)


def test_pictures_both_in_and_out_of_classes_are_refused(folder):
    with pytest.raises(FormatError, match=r"outside them, such as b\.png"):
        read(folder("cat/a.png", "b.png"))


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_UNPACKED_BYTES"])
def test_limits_of_size_are_kept(folder, monkeypatch, limit):
    monkeypatch.setattr(listings, limit, 1)
    with pytest.raises(InputError, match="over"):
        read(packed(folder("a.png", "b.png"), "a.tar.gz"))


def test_wordnet_ids_agree_with_a_labelled_sample(real_data):
    with (real_data("imagenet-sample") / "labels.csv").open(encoding="utf-8") as file:
        wanted = {row["wnid"]: int(row["label"]) for row in csv.DictReader(file)}
    assert classes.indices(wanted, None) == wanted
    assert load_dataset("imagenet-sample", transform=shade).labels == list(range(1000))


@pytest.mark.parametrize(
    "layout",
    [
        "train/cat train/dog dev/cat dev/dog",
        "eval/cat eval/dog training_set/cat training_set/dog",
        "cat/train cat/test dog/train dog/test",
        "pets/train/cat pets/test/cat",
    ],
)
def test_splits_are_not_read_as_classes_or_as_parts_of_one(folder, layout):
    with pytest.raises(FormatError, match="splits"):
        read(folder(*(f"{place}/a.png" for place in layout.split())))


def test_a_class_may_keep_its_pictures_in_sub_folders(folder):
    root = folder("bus/images/a.png", "bus/red/a.png", "train/images/a.png", "train/steam/a.png")
    assert read(root) == [(0, 0), (1, 0), (2, 1), (3, 1)]
