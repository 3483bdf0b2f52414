"""The `kiln` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys

import typer

from kiln.cli import compile_command, inspect_commands, service_commands
from kiln.cli.terminal import say
from kiln.errors import KilnError

app = typer.Typer(
    help="Compile ONNX models into faster, checked artifacts for stock ONNX Runtime.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(compile_command.compile_)
app.command("explain")(inspect_commands.explain)
app.command("verify")(inspect_commands.verify)
app.command("profile")(inspect_commands.profile)
app.command("serve")(service_commands.serve)
app.command("api")(service_commands.api)
app.command("worker")(service_commands.worker)


def main() -> None:
    try:
        app(prog_name="kiln")
    except KilnError as error:
        say(f"Error ({error.code}): {error.message}", err=True)
        sys.exit(1)
    except OSError as error:
        say(f"Error: {error}", err=True)
        sys.exit(1)
