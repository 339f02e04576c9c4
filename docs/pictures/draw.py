"""Draws the manual's pictures beside this file: `make pictures`."""

import pathlib
import re
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import dataset_serialization as ds

FOLDER = pathlib.Path(__file__).parent
BLUE = "#3b6ea8"
CLIENTS, LABELS = 20, 10


def stages() -> Figure:
    """Draws the stages that `inspect_dataset` lists for the shipping guide's pipeline, from its sources to its end."""
    images = tf.data.Dataset.from_tensor_slices(tf.zeros([1000, 8, 8]))
    dataset = tf.data.Dataset.zip((images, tf.data.Dataset.range(1000))).shuffle(100).batch(32)
    listed = ds.inspect_dataset(ds.serialize_dataset(dataset)).stages
    figure, axes = plt.subplots(figsize=(8, 1.8), layout="constrained")
    latest_box_at = {}  # Each stage is listed after the stage that reads it, and one level deeper.
    for number, stage in enumerate(listed):
        peers = [place for place, other in enumerate(listed) if other.depth == stage.depth]
        position = -stage.depth, (len(peers) - 1) / 2 - peers.index(number)
        text = "\n".join([stage.name, *(f"{name}={value}" for name, value in stage.arguments.items())])
        outline = {"boxstyle": "round,pad=0.5", "facecolor": "#eaf1fa", "edgecolor": BLUE}
        box = axes.text(*position, text, ha="center", va="center", family="monospace", size=9, bbox=outline)
        if reader := latest_box_at.get(stage.depth - 1):
            arrow = {"arrowstyle": "->", "color": BLUE, "patchA": box, "patchB": reader, "shrinkA": 8, "shrinkB": 8}
            axes.annotate("", reader.get_position(), position, arrowprops=arrow)
        latest_box_at[stage.depth] = box
    axes.set(xlim=(-max(latest_box_at) - 0.5, 0.5), ylim=(-1, 1))
    axes.set_axis_off()
    return figure


def skew() -> Figure:
    """Draws how many examples of each label each client gets, under four partitioners."""
    partitioners = {
        "iid": ds.partitioners.iid(CLIENTS),
        "dirichlet, alpha=0.5": ds.partitioners.dirichlet(CLIENTS, "y", alpha=0.5),
        "dirichlet, alpha=0.1": ds.partitioners.dirichlet(CLIENTS, "y", alpha=0.1),
        "shards, 2 a client": ds.partitioners.shards(CLIENTS, "y", 2),
    }
    figure, panels = plt.subplots(1, len(partitioners), figsize=(9, 2.8), sharey=True, layout="constrained")
    for axes, (title, partitioner) in zip(panels, partitioners.items(), strict=True):
        with tempfile.TemporaryDirectory() as folder, ds.ClientStore(f"{folder}/clients.store", "w") as store:
            store.add_partitioned({"y": np.arange(10_000) % LABELS}, partitioner)
            clients = store.counts(by="y").values()
        counts = np.array([[client.get(label, 0) for label in range(LABELS)] for client in clients])
        shares = counts / counts.sum(axis=1, keepdims=True)
        for label, (widths, ends) in enumerate(zip(shares.T, shares.cumsum(axis=1).T, strict=True)):
            axes.barh(range(CLIENTS), widths, left=ends - widths, label=str(label))
        axes.set(title=title, xlim=(0, 1), xticks=[], yticks=[], xlabel="share of its examples")
    panels[0].set_ylabel("one bar for each client")
    figure.legend(*panels[0].get_legend_handles_labels(), title="label", loc="outside right center", frameon=False)
    return figure


def speed() -> Figure:
    """Draws the ratios that are bold in the tables of performance.md, whose columns are work, baseline and ratio."""
    page = (FOLDER.parent / "performance.md").read_text().replace("`", "")
    rows = re.findall(r"(?m)^\| (.+?) \| (.+?) \| \*\*([\d.]+)\*\*", page)
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(rows) + 0.6), layout="constrained")
    bars = axes.barh([f"{work}\nagainst {other}" for work, other, _ in rows], [float(row[2]) for row in rows])
    plt.setp(bars, color=BLUE)
    axes.bar_label(bars, [row[2] for row in rows], padding=3)
    axes.set(xlabel="times faster", xmargin=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for draw in stages, skew, speed:
        draw().savefig(FOLDER / f"{draw.__name__}.png", dpi=110, metadata={"Software": None})
