"""The `uniaction` command. Each command is a thin function that imports its work lazily."""

import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, Parameter

app = App(
    name="uniaction",
    help="UniAction, an action-conditioned video world model, in JAX.",
    default_parameter=Parameter(negative=()),
    result_action="return_none",
)
app.command("uniaction_jax.cli.demo:demo")
app.command("uniaction_jax.cli.generate:generate")
app.command("uniaction_jax.cli.generate:decode")
app.command("uniaction_jax.cli.preview:preview")
app.command("uniaction_jax.cli.evaluate:app", name="eval")
app.command("uniaction_jax.cli.cache:cache")
app.command("uniaction_jax.cli.convert:convert")
app.command("uniaction_jax.cli.train:train")
app.command("uniaction_jax.cli.plan:plan")
app.command("uniaction_jax.cli.doctor:doctor")
app.command("uniaction_jax.cli.toy:app", name="toy")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Bad input ends it with one message and status 1."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(arguments)
    except (ValueError, OSError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(1)
