"""The official recipe on Wan2.2-TI2V-5B, whose clips are a quarter as many tokens."""

from ml_collections import ConfigDict

from uniaction_jax.configs import a14b


def get_config() -> ConfigDict:
    config = a14b.get_config()
    config.run.save_every = 250  # its updates are quicker
    return config
