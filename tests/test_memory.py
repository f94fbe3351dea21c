import csv
import signal
import time
import tracemalloc

from PIL import Image

from utils.base.plots import plot_memory
from utils.memory_recorder import MemoryRecorder


def read(folder):
    with (folder / "memory.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_labels_peaks_and_continuing(tmp_path):
    with MemoryRecorder(tmp_path) as recorder:
        recorder.record("epoch")
        before, block = recorder.peak["process_mib"], b"x" * 200_000_000
        while recorder.peak["process_mib"] < before + 150:  # until the thread has looked
            time.sleep(0.005)
        del block
        recorder.record("epoch")
    with (tmp_path / "memory.csv").open("a") as file:
        file.write("9.9,to")
    with MemoryRecorder(tmp_path, with_time=True) as recorder:
        recorder.record('$\\bad$, "x"')
    rows = read(tmp_path)
    assert [row["label"][:11] for row in rows if row["label"]] == ["epoch", "epoch", '$\\bad$, "x"']
    assert max(float(row["process_mib"]) for row in rows) > before + 150
    seconds = [float(row["seconds"]) for row in rows]
    assert seconds == sorted(seconds)
    assert Image.open(recorder.plot()).width > 600
    assert recorder.peak["process_mib"] < before + 150  # each recorder has a peak of its own


def test_workers_forks_and_a_kill(project):
    project.write(
        "hog.py",
        """
        import os, time
        from utils.memory_recorder import MemoryRecorder

        recorder = MemoryRecorder("record")
        recorder.record("parent")
        if os.fork() == 0:
            block = b"x" * 300_000_000
            recorder.record("child")
        time.sleep(99)
        """,
    )

    def seen():
        rows = read(project / "record") if (project / "record/memory.csv").exists() else []
        labels = {row["label"] for row in rows}
        return "child" in labels and any(float(row["workers_mib"] or 0) > 250 for row in rows)

    project.start("hog.py").until(seen).signal_group(signal.SIGKILL).wait(-9)
    marks = {row["label"]: float(row["process_mib"]) for row in read(project / "record")}
    assert marks["child"] > marks["parent"] + 200


def test_a_long_record_is_plotted_in_bounded_memory(tmp_path):
    def peak_for(count):
        sizes = dict.fromkeys(["process_mib", "workers_mib", "torch_gpu_mib", "gpu_mib"], 1.0)
        rows = ((i, f"val {i}" if i % 50 == 0 else "", sizes.copy()) for i in range(count))
        tracemalloc.start()
        plot_memory(rows, tmp_path / "memory.png")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    plot_memory([], tmp_path / "memory.png")
    assert peak_for(100_000) < 2 * peak_for(12_000)


def test_a_peak_between_two_samples_is_recorded(project):
    code = """
        from utils.memory_recorder import MemoryRecorder
        with MemoryRecorder(".", interval=99) as recorder:
            recorder.record("before")
            before = recorder.peak["process_mib"]
            b"x" * (900 << 20) + b""
            recorder.record("after")
        print(recorder.peak["process_mib"] - before)
    """
    assert float(project.run(project.write("peak.py", code)).out) > 800
