"""Small datasets in LeRobot's layouts, written without trajkit.

Frame i of a dataset is grey, at the level `level(i)`, which lossy video keeps to within 3.
"""

import itertools
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERAS = "observation.images.top", "observation.images.wrist"
FPS, SIZE = 30, (16, 24)


def level(index):
    return 20 + np.asarray(index) * 11 % 220


def write_video(path, indices, size=SIZE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            "libx264", FPS, options={"crf": "10", "g": "4", "threads": "1"}
        )
        stream.height, stream.width = size
        for index in indices:
            pixels = np.full((*size, 3), level(index), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def make(root, version="v3.0", lengths=(5, 13, 4), cameras=CAMERAS[:1], **columns):
    """A keyword such as `next_done` is a column of `[S]`, and None leaves one out.

    The second camera shows the frames from 7 on.
    """
    steps, edges = sum(lengths), np.cumsum([0, *lengths])
    index, numbers = np.arange(steps), np.repeat(np.arange(len(lengths)), lengths)
    arrays = {
        "observation.state": np.stack([index, -index], 1).astype(np.float32),
        "action": (index[:, None] + [0.25, 0.5, 0.75]).astype(np.float32),
        "timestamp": ((index - edges[numbers]) / FPS).astype(np.float32),
        "frame_index": index - edges[numbers],
        "episode_index": numbers,
        "index": index,
        "task_index": numbers % 2,
    } | {name.replace("_", ".", name != "task_index"): each for name, each in columns.items()}
    arrays = {name: np.asarray(each) for name, each in arrays.items() if each is not None}
    features = {name: {"dtype": "video", "shape": [*SIZE, 3]} for name in cameras} | {
        name: {
            "dtype": "string" if each.dtype.kind == "U" else each.dtype.name,
            "shape": each.shape[1:] or [1],
        }
        for name, each in arrays.items()
    }
    table = pa.table({name: each.tolist() for name, each in arrays.items()})
    episodes = [{"episode_index": k, "length": int(length)} for k, length in enumerate(lengths)]
    tasks = [{"task_index": 0, "task": "pick"}, {"task_index": 1, "task": "plaçe"}]
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        paths = {
            "data_path": f"data/{file}.parquet",
            "video_path": f"videos/{{video_key}}/{file}.mp4",
        }
        write_table(root / "data/chunk-000/file-000.parquet", table, row_group_size=7)
        for k, camera in enumerate(cameras):
            write_video(root / f"videos/{camera}/chunk-000/file-000.mp4", index + 7 * k)
        for record, start, stop in zip(episodes, edges, edges[1:]):
            record |= {"data/chunk_index": 0, "data/file_index": 0}
            place = {
                "chunk_index": 0,
                "file_index": 0,
                "from_timestamp": start / FPS,
                "to_timestamp": stop / FPS,
            }
            record |= {
                f"videos/{name}/{key}": each for name in cameras for key, each in place.items()
            }
        write_table(
            root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes)
        )
        tasks = pa.Table.from_pylist(tasks).rename_columns(["task_index", "__index_level_0__"])
        write_table(root / "meta/tasks.parquet", tasks)
    else:
        chunk, file = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
        paths = {
            "data_path": f"data/{chunk}/{file}.parquet",
            "video_path": f"videos/{chunk}/{{video_key}}/{file}.mp4",
        }
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            place = {"episode_chunk": number // 2, "episode_index": number}
            write_table(root / paths["data_path"].format(**place), table[start:stop])
            for k, camera in enumerate(cameras):
                path = root / paths["video_path"].format(video_key=camera, **place)
                write_video(path, index[start:stop] + 7 * k)
        for name, rows in ("episodes", episodes), ("tasks", tasks):
            lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
            (root / f"meta/{name}.jsonl").write_text("".join(lines), "utf-8")
    counts = {"total_episodes": len(lengths), "total_frames": int(steps), "chunks_size": 2}
    info = {"codebase_version": version, "fps": FPS, **counts, **paths, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def edit_info(root, camera=None, **changes):
    """`camera` has changes for the first camera's feature."""
    info = json.loads((root / "meta/info.json").read_text())
    if camera:
        info["features"][CAMERAS[0]] |= camera
    (root / "meta/info.json").write_text(json.dumps(info | changes))


def edit_rows(path, change):
    """`change` edits the list of a parquet file's rows in place."""
    rows = pq.ParquetFile(path).read().to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows), path)


def assert_shows(frames, indices):
    assert frames.dtype == np.uint8 and frames.shape[::3] == (len(indices), 3)
    assert np.abs(frames - level(indices)[:, None, None, None]).max() <= 3
