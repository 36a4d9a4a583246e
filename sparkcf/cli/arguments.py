"""The jobs, their arguments, and the argparse parser that is built from both."""

import argparse
from dataclasses import Field, dataclass, field, fields
from datetime import datetime
from typing import Any, NoReturn

from sparkcf import __version__
from sparkcf.models.registry import ALGORITHM_NAMES
from sparkcf.redaction import redact
from sparkcf.settings.base import MAX_TOP


def _define_argument(metavar: str | None, help_text: str, default: Any = None, **metadata: Any) -> Any:
    """Return a field of `Arguments`. A field with no `metavar` is a flag; `metadata` may hold pydantic's limits."""
    return field(default=default, metadata={"metavar": metavar, "help": help_text, **metadata})


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The arguments of all jobs. Those that a job does not take keep their defaults."""

    input: str = _define_argument("PATH", "the events, or the pairs for predict: a file, directory, glob or table:NAME")
    output: str = _define_argument("DIR", "the output directory")
    model: str = _define_argument("MODEL", "a model directory that train wrote")
    algorithm: tuple[str, ...] = _define_argument(
        "NAME", f"one of {', '.join(ALGORITHM_NAMES)} (default: auto)", ("auto",)
    )
    users: str | None = _define_argument("PATH", "a table of user attributes")
    items: str | None = _define_argument("PATH", "a table of item attributes")
    top: int = _define_argument("N", "the length of each list (default: 10)", 10, ge=1, le=MAX_TOP)
    target_users: str | None = _define_argument("PATH", "recommend only for these users", option="for")
    fresh: str | None = _define_argument(
        "PATH", "events since training: they count as seen, and their users are folded in"
    )
    allow: str | None = _define_argument("PATH", "recommend only these items")
    block: str | None = _define_argument(
        "PATH", "exclude these items, (user, item) pairs or (item, similar_item) pairs"
    )
    test: str | None = _define_argument("PATH", "the held-out events (default: split the input as evaluate.* says)")
    lists: tuple[tuple[str, str], ...] = _define_argument(
        "NAME=PATH", "another system's lists, scored on the same split (repeatable)", ()
    )
    as_of: datetime | None = _define_argument("DATE", "run as of the start of this UTC day (default: now)")
    promote: str | None = _define_argument("ID", "publish this run, even if a gate refused it")
    rollback: bool = _define_argument(None, "publish the previous run again", False)
    overwrite: bool = _define_argument(None, "replace an output that sparkcf wrote", False)
    json: bool = _define_argument(None, "print one JSON object on standard output", False)

    @property
    def input_paths(self) -> list[str | None]:
        """Every table and model that the job reads, which its output must not overlap."""
        tables = [self.users, self.items, self.target_users, self.fresh, self.allow, self.block, self.test]
        return [self.input, self.model, *tables, *(path for _, path in self.lists)]


# The fields of `Arguments` by option name, such as "as-of".
OPTIONS: dict[str, Field[Any]] = {
    argument.metadata.get("option", argument.name.replace("_", "-")): argument for argument in fields(Arguments)
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """One subcommand: its help text, and the names of its required and optional options."""

    help: str
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    @property
    def options(self) -> tuple[str, ...]:
        """Every option that the job takes, including those common to all jobs."""
        return (*self.required, *self.optional, "overwrite", "json")


_TRAIN_OPTIONS = ("algorithm", "users", "items")
_RECOMMEND_OPTIONS = ("top", "for", "fresh", "allow", "block")
_EVALUATE_OPTIONS = (*_TRAIN_OPTIONS, "test", "lists", "top")

JOBS = {
    "demo": Job(help="generate a small shop, train, evaluate and print a few lists", optional=("output",)),
    "train": Job(help="train a model", required=("input", "output"), optional=_TRAIN_OPTIONS),
    "predict": Job(help="predict a rating for each pair", required=("model", "input", "output")),
    "recommend": Job(help="write each user's top-N list", required=("model", "output"), optional=_RECOMMEND_OPTIONS),
    "similar": Job(
        help="write each item's most similar items", required=("model", "output"), optional=("top", "allow", "block")
    ),
    "evaluate": Job(help="compare algorithms, as A,B,...", required=("input", "output"), optional=_EVALUATE_OPTIONS),
    "tune": Job(help="search one algorithm's settings", required=("input", "output"), optional=_EVALUATE_OPTIONS),
    "nightly": Job(
        help="train, recommend, check the gates and publish",
        required=("output",),
        optional=("input", "as-of", *_TRAIN_OPTIONS, *_RECOMMEND_OPTIONS, "promote", "rollback"),
    ),
}


class _RedactingParser(argparse.ArgumentParser):
    """A parser whose error messages, which quote the command line, show no credentials."""

    def error(self, message: str) -> NoReturn:
        super().error(redact(message))


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. It converts no values and requires no option, since a config file may supply any."""
    parser = _RedactingParser("sparkcf", description="Predicted ratings and top-N lists, as a Spark batch job.")
    parser.add_argument("--version", action="version", version=f"sparkcf {__version__}")
    subparsers = parser.add_subparsers(dest="job", required=True, metavar="JOB")
    for name, job in JOBS.items():
        description = job.help.capitalize() + "."
        job_parser = subparsers.add_parser(name, help=job.help, description=description, allow_abbrev=False)
        for option in job.options:
            _add_option(job_parser, option, is_required=option in job.required)
        job_parser.add_argument("--config", metavar="FILE.toml", help="settings, and any of these arguments")
        job_parser.add_argument(
            "--set", metavar="KEY=VALUE", action="append", default=[], help="a setting, which overrides the file"
        )
    return parser


def _add_option(parser: argparse.ArgumentParser, option: str, *, is_required: bool) -> None:
    metadata = OPTIONS[option].metadata
    help_text = f"{metadata['help']} (required)" if is_required else metadata["help"]
    if metadata["metavar"] is None:
        parser.add_argument(f"--{option}", dest=option, help=help_text, action="store_true", default=None)
    else:
        action = "append" if option == "lists" else "store"
        parser.add_argument(f"--{option}", dest=option, help=help_text, action=action, metavar=metadata["metavar"])
