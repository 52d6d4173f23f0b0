"""From nothing to the toy model. Each step is skipped if its folder is already there."""

import functools
import shutil
from pathlib import Path

from uniaction_jax.outputs import whole_or_nothing
from uniaction_jax.toy.blank import write_blank
from uniaction_jax.toy.codec_fitting import fit_codec
from uniaction_jax.toy.dataset import TABLE, write_dataset
from uniaction_jax.toy.measures import DISTILLED
from uniaction_jax.training.run import CACHE, train

DATASET, BLANK, MODEL = "dataset", "blank", "model"

train_toy = functools.partial(train, config="toy", resume=True, mesh="data=1")


def ensure_dataset(folder: Path, clips: int) -> Path:
    """The table of `folder`'s dataset."""
    if not (folder / DATASET).exists():
        with whole_or_nothing(folder / DATASET) as draft:
            write_dataset(draft, clips)
    return folder / DATASET / TABLE


def make_world(folder: Path, clips: int, codec_updates: int) -> tuple[Path, Path]:
    """The blank backbone's folder and the dataset's table."""
    table = ensure_dataset(folder, clips)
    if not (folder / BLANK).exists():
        with whole_or_nothing(folder / BLANK) as draft:
            write_blank(draft, fit_codec(codec_updates))
    return folder / BLANK, table


def build(folder: Path, blank: Path, table: Path, max_updates: int | None) -> Path:
    """Train and distil. The result is laid out as the bundled model is."""
    stages = ("backbone", "stage2", "distil") if max_updates is not None else ()
    changes: dict[str, object] = {f"{stage}.updates": max_updates for stage in stages}
    model = train_toy(blank, folder / "training", sources=table, changes=changes)
    distilled = train_toy(
        model,
        folder / "distilling",
        cache_manifest=folder / "training" / CACHE,
        changes=changes | {"stages": "distil"},
    )
    with whole_or_nothing(folder / MODEL) as draft:
        shutil.copytree(model, draft)
        shutil.copytree(distilled, draft / DISTILLED)
    return folder / MODEL
