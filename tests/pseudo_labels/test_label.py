import json

from pseudo_labels.label import list_coco_images
from pseudo_labels.records import prepare_resume, read_records


def test_prepare_resume_truncates_partial_last_line(tmp_path):
    path = tmp_path / "labels/duts.jsonl"
    assert prepare_resume(path) == set()
    path.write_text('{"name": "a"}\n{"name": "b", "pa')
    assert prepare_resume(path) == {"a"}
    with path.open("a") as file:
        file.write('{"name": "b"}\n')
    assert read_records(path) == [{"name": "a"}, {"name": "b"}]


def test_list_coco_images_skips_duplicates_crowds_and_small_boxes(tmp_path):
    boxes = [
        {"bbox": [1, 2, 30, 40]},
        {"bbox": [0, 0, 9, 9]},
        {"bbox": [0, 0, 50, 50], "iscrowd": 1},
    ]
    coco = {
        "categories": [{"id": 7, "name": "dog"}],
        "images": [{"id": 1, "file_name": "x.jpg"}],
        "annotations": [
            {"id": index, "image_id": 1, "category_id": 7} | box for index, box in enumerate(boxes)
        ],
    }
    for name in "ab":
        (tmp_path / name / "data").mkdir(parents=True)
        (tmp_path / name / "data/x.jpg").touch()
        (tmp_path / name / "labels.json").write_text(json.dumps(coco))
    (record,) = list_coco_images(tmp_path)
    assert record["path"] == "a/data/x.jpg"
    assert record["things"] == [{"annotation": 0, "label": "dog", "xyxy": [1, 2, 31, 42]}]
