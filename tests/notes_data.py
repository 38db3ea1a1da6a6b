"""Short texts whose label follows from one word, and a job that learns them in a blink."""

import csv
import random

from edgefl.job.file import load_job

JOB = """
method = "split"
rounds = 2

[data]
task = "classify"
train = "notes.csv"
inputs = ["text"]
target = "label"
max_tokens = 24

[model]
width = 32
layers = 2
heads = 2

[train]
steps = 16
batch = 16
lr = 0.005

[simulate]
devices = 2
"""


def write_notes_job(folder):
    """One row in six is urgent."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=4)) for _ in range(80)]
    with (folder / "notes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", "x", "y", "z"])
        for row in range(480):
            label = "routine" if row % 6 else "urgent"
            text = [label, *draw.choices(words, k=draw.randint(4, 9))]
            numbers = [round(draw.gauss(3 * (label == "urgent"), 1), 3) for _ in "xyz"]
            writer.writerow([" ".join(draw.sample(text, len(text))), label, *numbers])
    (folder / "job.toml").write_text(JOB)
    return folder / "job.toml"


def notes_job(folder, *settings):
    """A key that the changed job would ignore is an error, so it goes."""
    job, changed = JOB, " ".join(settings)
    if "-lm" in changed:
        job = job.replace('target = "label"', "")
    if "['x','y'" in changed:
        job = job.replace("max_tokens = 24", "")
    (path := write_notes_job(folder)).write_text(job)
    return load_job(path, settings)
