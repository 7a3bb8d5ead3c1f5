"""The `psim` command. Each subcommand imports the slow libraries only when it runs."""

import gc
import logging
import os
import sys
import threading

import click

from .. import __version__
from ..errors import PsimError, RunStoppedError
from . import result_commands, run_commands, shard_commands, streams

_KEYBOARD_INTERRUPT_EXIT_CODE = 130  # 128 + SIGINT, as shells report it
_GC_THRESHOLD = 500_000  # allocations between collections; imports make many objects and no garbage


class _CommandGroup(click.Group):
    """Lists commands in their declared order, and turns expected errors into exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        """Run the subcommand, and report a failure as a message without a traceback."""
        try:
            return super().invoke(ctx)
        except PsimError as error:
            message = str(error) if isinstance(error, RunStoppedError) else f"Error: {error}"
            click.echo(message, err=True)
            ctx.exit(error.exit_code)
        except MemoryError:
            raise click.ClickException("out of memory; see --means-only and --shard") from None
        except OSError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(_KEYBOARD_INTERRUPT_EXIT_CODE)


@click.group(
    cls=_CommandGroup,
    commands=[*run_commands.COMMANDS, *result_commands.COMMANDS, *shard_commands.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="psim")
def psim() -> None:
    """Simulate on-line learning in teacher-student models, and compare the learning curves with the
    exact theory for input dimension N → ∞.

    Start with: psim run --scenario output-noise --lam 0.1
    """
    package_logger = logging.getLogger(__name__.partition(".")[0])
    package_logger.handlers = [logging.StreamHandler()]
    package_logger.setLevel(logging.INFO)


def main() -> None:
    """Set up the process for the command line, run `psim` and exit with its code."""
    # BLAS threads would cost start-up time and ignore the job's CPU allocation.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Figures go to files, and a backend inherited from a notebook may not be installed.
    os.environ.pop("MPLBACKEND", None)
    gc.set_threshold(_GC_THRESHOLD)
    streams.wrap_standard_streams()
    try:
        psim(prog_name="psim")
    except SystemExit as system_exit:
        # A normal shutdown would unload compiled code that an abandoned worker is still running.
        if any(thread.name == "psim" for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(int(system_exit.code or 0))
        gc.freeze()  # skips the garbage collection at shutdown
        raise
