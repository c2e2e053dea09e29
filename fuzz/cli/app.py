"""The command line. Commands import their work when called, which keeps `--help` quick."""

import contextlib
import gc
import io
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilefuzz import __version__
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.fuzz.cli.commands import INTERRUPTED, PROBLEM
from tilefuzz.fuzz.cli.options import (
    Against,
    AgainstDevice,
    CompileFor,
    Convention,
    CorpusDir,
    DeviceOption,
    Id,
    JsonFile,
    JunitFile,
    Memory,
    OneTarget,
    PrecisionOption,
    Reference,
    Targets,
    Timeout,
    Verbose,
    corpus_of,
    kernels_of,
    with_reference,
)
from tilefuzz.fuzz.reporting.terminal import complain
from tilefuzz.fuzz.settings import MOST_JOBS, Settings, read_settings
from tilefuzz.fuzz.settings.parsing import parse_pairs, parse_time, parse_where
from tilefuzz.targets.devices import Device
from tilefuzz.targets.worker.allocator import keep_freed_memory

app = typer.Typer(
    help="Finds the inputs on which an accelerator kernel is wrong, and hands back the smallest one.",
    epilog="Exit status: 0 clean or known; 1 a finding; 2 wrong usage, a broken set-up, or nothing ran.",
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)  # fmt: skip


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilefuzz {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="kernels.py, kernels.py::name, a module, or a built-in name or glob such as 'pallas.*'. "
            "[default: targets in pyproject.toml, else a few built-in real kernels]",
        ),
    ] = None,
    reference: Reference = None,
    time: Annotated[
        str | None,
        typer.Option(metavar="T", help="For the whole run, such as 90, 10m or 1h30m. [default: 60s without --cases]"),
    ] = None,
    cases: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Per target, not counting shrinking and reruns.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The same seed gives the same cases. [default: random]")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs",
            "-j",
            metavar="N",
            min=1,
            max=MOST_JOBS,
            help="Kernels to run at once, each on a device of its own. [default: 1, or all that a cluster has]",
        ),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the last campaign of these targets.")] = False,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto, or none.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=A,B", help="Narrow a field's domain to values, or to a range A..B or A..B:STEP."),
    ] = None,
    force_where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=A,B", help="Replace a field's domain, even beyond what the target declares."),
    ] = None,
    device: DeviceOption = None,
    compile_for: CompileFor = None,
    against: Against = None,
    against_device: AgainstDevice = None,
    exact: Annotated[bool, typer.Option("--exact", help="With --against, any differing bit is a finding.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 2 if a target is inconclusive.")] = False,
    timeout: Timeout = None,
    memory: Memory = None,
    corpus: CorpusDir = None,
    json: JsonFile = None,
    junit: JunitFile = None,
    verbose: Verbose = False,
) -> None:
    """Fuzz kernels, then shrink and save what fails.

    \b
    Examples:
      tilefuzz run kernels.py --time 48h --jobs 8
      tilefuzz run torch.sdpa --cases 500 --where dtype=bfloat16 --where seq_len=100..300
      tilefuzz run new.py --against old.py --exact
      tilefuzz run solution.py --reference problem.py
    """
    from tilefuzz.fuzz.cli.commands import run as command

    if against and not targets and not resume:
        raise UsageError("--against needs a first kernel, as in `tilefuzz run new.py --against old.py`.")
    typed = Settings(
        targets=with_reference(targets, reference), corpus=str(corpus) if corpus else None, time=time, cases=cases,
        seed=seed, jobs=jobs,
        cluster=cluster, device=device, timeout=timeout, memory=memory, where=where or [],
        force_where=force_where or [], compile_for=compile_for, against=against, against_device=against_device,
        exact=exact or None, strict=strict or None,
    )  # fmt: skip
    raise typer.Exit(command.run(typed, resuming=resume, verbose=verbose, json_path=json, junit_path=junit))


@app.command()
def status(
    everything: Annotated[bool, typer.Option("--all", help="Also show earlier campaigns.")] = False,
    corpus: CorpusDir = None,
    json: JsonFile = None,
) -> None:
    """Show the running campaigns, or else the last one."""
    from tilefuzz.fuzz.cli.commands.status import show_status

    raise typer.Exit(show_status(corpus_of(corpus), corpus, json, everything=everything))


@app.command()
def replay(
    findings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID or PATH]...", help="The findings to rerun. [default: all in the corpus]"),
    ] = None,
    target: Targets = None,
    reference: Reference = None,
    device: DeviceOption = None,
    compile_for: CompileFor = None,
    against: Against = None,
    against_device: AgainstDevice = None,
    timeout: Timeout = None,
    memory: Memory = None,
    corpus: CorpusDir = None,
    json: JsonFile = None,
    junit: JunitFile = None,
) -> None:
    """Rerun saved findings: failing, fixed, flaky, not seen or could not run.

    A finding runs on its own target if that is among the kernels, and otherwise on each --target of its op.
    """
    from tilefuzz.fuzz.cli.commands import saved

    kernels = kernels_of(with_reference(target, reference), Settings(
        device=device, compile_for=compile_for, against=against, against_device=against_device, timeout=timeout,
        memory=memory,
    ))  # fmt: skip
    raise typer.Exit(saved.replay_all(corpus_of(corpus), findings or [], kernels, json, junit))


@app.command("list")
def list_(
    op: Annotated[str | None, typer.Argument(metavar="[OP]", help="Show this op's arguments and fields.")] = None,
    corpus: CorpusDir = None,
    json: JsonFile = None,
) -> None:
    """List ops, targets and saved findings."""
    from tilefuzz.fuzz.cli.commands.listing import list_everything

    raise typer.Exit(list_everything(op, read_settings().targets, corpus_of(corpus), json))


@app.command()
def report(
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page.")] = Path("tilefuzz-report.html"),
    campaign: Annotated[
        int | None, typer.Option(metavar="N", help="Only this campaign, by its number in `status --all`.")
    ] = None,
    corpus: CorpusDir = None,
) -> None:
    """Write the findings and what was run as one HTML page, which opens offline."""
    from tilefuzz.fuzz.cli.commands.report import write_report

    raise typer.Exit(write_report(corpus_of(corpus), corpus, campaign, out))


@app.command()
def doctor(device: DeviceOption = None, json: JsonFile = None) -> None:
    """Try each back end on one case, and say what to install for the rest.

    With --device, it exits 2 if nothing runs there.
    """
    from tilefuzz.fuzz.cli.commands.doctor import check_machine

    raise typer.Exit(check_machine(Device.parse(device or "auto"), json))


@app.command()
def show(finding: Id, corpus: CorpusDir = None) -> None:
    """Print a saved finding and its inputs, without running anything."""
    from tilefuzz.fuzz.cli.commands import saved

    raise typer.Exit(saved.show(corpus_of(corpus), corpus_of(None), finding))


@app.command()
def shrink(
    finding: Id,
    target: Targets = None,
    reference: Reference = None,
    time: Annotated[str, typer.Option(metavar="T", help="The most to spend.")] = "10m",
    device: DeviceOption = None,
    compile_for: CompileFor = None,
    against: Against = None,
    against_device: AgainstDevice = None,
    timeout: Timeout = None,
    memory: Memory = None,
    corpus: CorpusDir = None,
) -> None:
    """Shrink a saved finding further. It keeps its id."""
    from tilefuzz.fuzz.cli.commands import saved

    kernels = kernels_of(with_reference(target, reference), Settings(
        device=device, compile_for=compile_for, against=against, against_device=against_device, timeout=timeout,
        memory=memory,
    ))  # fmt: skip
    raise typer.Exit(saved.shrink(corpus_of(corpus), corpus_of(None), finding, kernels, parse_time(time, "--time")))


@app.command()
def known(
    finding: Id,
    reason: Annotated[str | None, typer.Argument(metavar="[REASON]", help="Why it should not fail a run.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the mark.")] = False,
    corpus: CorpusDir = None,
) -> None:
    """Mark a finding as known: it is still shown, but fails no run."""
    from tilefuzz.fuzz.cli.commands import saved

    if clear == bool(reason and reason.strip()):
        raise UsageError("give either a reason, or --clear to remove the mark.")
    raise typer.Exit(saved.mark_known(corpus_of(corpus), finding, None if clear else reason))


@app.command()
def merge(
    sources: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Corpora to copy from. They stay as they are.")
    ],
    corpus: CorpusDir = None,
) -> None:
    """Copy other corpora's findings into this one."""
    from tilefuzz.fuzz.cli.commands import merge_and_prune

    raise typer.Exit(merge_and_prune.merge_corpora(corpus_of(corpus), sources))


@app.command()
def prune(
    fixed: Annotated[bool, typer.Option("--fixed", help="Also remove those that pass where they once failed.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    target: Targets = None,
    reference: Reference = None,
    device: DeviceOption = None,
    timeout: Timeout = None,
    memory: Memory = None,
    corpus: CorpusDir = None,
    verbose: Verbose = False,
) -> None:
    """Remove findings that show the same bug as another."""
    from tilefuzz.fuzz.cli.commands import merge_and_prune

    kernels = kernels_of(with_reference(target, reference), Settings(device=device, timeout=timeout, memory=memory))
    raise typer.Exit(merge_and_prune.prune(corpus_of(corpus), kernels, fixed=fixed, dry_run=dry_run, verbose=verbose))


@app.command()
def export(
    what: Annotated[str, typer.Argument(metavar="ID or OP", help="A saved finding, or an op for a new case.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="Where to write. [default: golden-ID or golden-OP]"),
    ] = None,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start from a named case; `tilefuzz list OP` shows them.")
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=VALUE", help="A field of the new case. Others are at their simplest."),
    ] = None,
    optional: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An optional argument for the new case to have.")
    ] = None,
    nz: Annotated[bool, typer.Option("--nz", help="Also write each matrix in Ascend's FRACTAL_NZ layout.")] = False,
    names: Annotated[
        str, typer.Option(metavar="plain|pypto", help="pypto writes the files that PyPTO's C++ tests read.")
    ] = "plain",
    issue: Annotated[bool, typer.Option("--issue", help="Also write a finding as a Markdown bug report.")] = False,
    precision: PrecisionOption = None,
    convention: Convention = None,
    target: OneTarget = None,
    reference: Reference = None,
    corpus: CorpusDir = None,
) -> None:
    """Write a case as raw .bin inputs, expected outputs and bounds, and a finding also as a standalone script.

    \b
    Examples:
      tilefuzz export paged_mla --set seq_len=17,300 --set block_size=128 --nz
      tilefuzz export nsa_block_scores --preset 4k1 --names pypto
    """
    from tilefuzz.fuzz.cli.commands import golden

    new_case = golden.NewCase(preset, parse_where(fields or [], "--set"), optional or [])
    overrides = golden.Overrides(
        parse_pairs(precision or [], "--precision"), parse_pairs(convention or [], "--convention")
    )
    with golden.KernelSources(*with_reference([target] if target else [], reference)) as sources:
        raise typer.Exit(
            golden.export(what, corpus_of(corpus), new_case, overrides, out, names, nz, sources, as_issue=issue)
        )


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `export` wrote, with out.bin added.")],
    result: Annotated[Path | None, typer.Option(metavar="FILE", help="Read this instead of DIR/out.bin.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="The result's dtype. [default: as in the manifest]")
    ] = None,
    precision: PrecisionOption = None,
    convention: Convention = None,
    target: OneTarget = None,
    reference: Reference = None,
    json: JsonFile = None,
) -> None:
    """Judge .bin outputs that another program computed from exported inputs."""
    from tilefuzz.fuzz.cli.commands import golden

    overrides = golden.Overrides(
        parse_pairs(precision or [], "--precision"), parse_pairs(convention or [], "--convention")
    )
    with golden.KernelSources(*with_reference([target] if target else [], reference)) as sources:
        raise typer.Exit(golden.check(folder, result, dtype, overrides, sources, json))


def main() -> None:
    keep_freed_memory()
    gc.set_threshold(50_000)  # each case makes thousands of objects, and hardly a cycle
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "linux":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a parent may have ignored it, which would hide exit statuses
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    run_command(sys.argv[1:])


def run_command(arguments: list[str]) -> None:
    """Runs one command line, and raises SystemExit with its status."""
    try:
        app(arguments, prog_name="tilefuzz")
    except KeyboardInterrupt:  # before typer is ready to catch it
        sys.exit(INTERRUPTED)
    except (UsageError, Unsupported, OSError) as error:
        # An OSError is something like a full disk under the log or the temporary folder.
        text = f"the system refused an operation: {error}." if isinstance(error, OSError) else str(error)
        with contextlib.suppress(OSError):
            complain(text)
        sys.exit(PROBLEM)
