"""The `kiln` command. Only the subcommand that runs is imported, so that `--help` is quick."""

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from kiln.cli.failures import Command, CompilerCommand

# Each with its module in this package, and its function or Typer there.
_COMMANDS = {
    "compile": ("compile_command", "compile_", "Compile a model, and leave the artifact in a folder."),
    "explain": ("explain_command", "explain", "Show what would be compiled and why, without building."),
    "verify": ("artifact_commands", "verify", "Check an artifact on this host, and time it."),
    "compare": ("compare_command", "compare", "Race two artifacts, and compare their outputs."),
    "profile": ("artifact_commands", "profile", "Time each kernel of an artifact."),
    "jobs": ("job_commands", "app", "List, follow, cancel and download a server's jobs."),
    "serve": ("service_commands", "serve", "Run the HTTP API, the web page and one worker."),
    "api": ("service_commands", "api", "Run the HTTP API and the web page alone."),
    "worker": ("service_commands", "worker", "Run one worker alone."),
    "adopt": ("service_commands", "adopt", "Give the service's blob store to another database."),
}
_FOR_A_CLIENT = ("compile", "jobs")  # The others need the whole of Kiln.


class _Kiln(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        if args[0] in _COMMANDS:
            module, attribute, _ = _COMMANDS[args[0]]
            found = getattr(import_module(f"kiln.cli.{module}"), attribute)
            app = typer.Typer(add_completion=False, rich_markup_mode=None)
            if isinstance(found, typer.Typer):
                app = found
            else:
                app.command(args[0], cls=Command if args[0] in _FOR_A_CLIENT else CompilerCommand)(found)
            self.commands[args[0]] = typer.main.get_command(app)
        return super().resolve_command(ctx, args)


def _show_version(wanted: bool) -> None:
    if wanted:
        from kiln.base.installation import kiln_version

        typer.echo(f"kiln {kiln_version()}")
        raise typer.Exit


def _own_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Declares the options of `kiln` itself, since Typer reads them from a signature."""


def main() -> None:
    # A pipe on Windows has a code page, which lacks most letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    own = typer.Typer(add_completion=False, rich_markup_mode=None)
    own.command()(_own_options)
    listed = [
        TyperCommand(name, short_help=text, add_help_option=False) for name, (*_, text) in _COMMANDS.items()
    ]
    kiln = _Kiln(
        name="kiln",
        help="Compile ONNX models into faster, checked artifacts for stock ONNX Runtime.",
        commands=listed,
        params=typer.main.get_command(own).params,
        no_args_is_help=True,
        rich_markup_mode=None,  # Rich's help takes as long to import as all the rest.
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    kiln(prog_name="kiln", windows_expand_args=False)  # Patterns, as for --only, are Kiln's to match.
