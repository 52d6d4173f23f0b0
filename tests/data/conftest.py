import pytest

from tests.data.datasets import write_numbered_video, write_table
from uniaction_jax.actions import conditions


@pytest.fixture
def table(tmp_path):
    """Twelve clips: forces, camera moves and no action in turn. Clip n starts on frame 3n."""
    rows = []
    for n in range(12):
        write_numbered_video(tmp_path / f"{n}.mp4", 9, first=3 * n)
        action = [conditions.force((0.5, 0.5), (0.6, n / 20)), conditions.camera("W"), None][n % 3]
        if action:
            conditions.save_condition(tmp_path / f"{n}.npz", action)
        prompt = "a ball " * (70 if n == 5 else n % 4)
        rows.append({"video": f"{n}.mp4", "prompt": prompt, "condition": action and f"{n}.npz"})
    return write_table(tmp_path / "clips.csv", rows)
