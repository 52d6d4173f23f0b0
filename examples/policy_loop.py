"""Plan with the world model: try each camera key in a fork, and take the one nearest a goal.

python examples/policy_loop.py
"""

from pathlib import Path

import numpy as np

from uniaction_jax import UniActionPipeline, conditions

IMAGE = Path(__file__).parents[1] / "docs/media/first-frame.png"
KEYS = "ADIK"


def main() -> None:
    pipe = UniActionPipeline.from_pretrained("toy")
    # The goal is where another sample ends up after a pan to the right.
    goal = pipe.generate(IMAGE, "", conditions.camera("D"), seed=1)[-1].astype(float)
    world = pipe.rollout(IMAGE, "")
    distances = {}
    for key in KEYS:
        last_frame = world.fork().step(conditions.camera(key))[-1]
        distances[key] = np.abs(last_frame - goal).mean()
        print(f"{key}: {distances[key]:.1f} levels from the goal")
    best = min(distances, key=distances.__getitem__)
    print(f"Pressing {best} gives {len(world.step(conditions.camera(best)))} frames")


if __name__ == "__main__":
    main()
