"""The spark-submit options on a submit.sh command line, and the Spark properties that result from them."""

import importlib.util
import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sparkcf.errors import UserError

FLAGS_WITHOUT_VALUE = ("--verbose", "-v", "--supervise", "--load-spark-defaults")
# The options that are another way to set a property.
PROPERTY_BY_OPTION = {
    "--master": "spark.master",
    "--remote": "spark.remote",
    "--deploy-mode": "spark.submit.deployMode",
    "--py-files": "spark.submit.pyFiles",
    "--files": "spark.files",
    "--archives": "spark.archives",
}
# The one option of submit.sh itself: an archive that holds a Python environment.
ENVIRONMENT_OPTION = "--environment"
_PROPERTY_LINE = re.compile(r"^[ \t]*(spark[\w.]+)[ \t=:]+(.*?)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class SparkOptions:
    """The options before the job's name, as (option, value) pairs in their order. A flag's value is empty."""

    pairs: list[tuple[str, str]]

    def get_value(self, option: str) -> str | None:
        """Return the last value of `option`, or None if it is absent."""
        return dict(self.pairs).get(option)

    def has_flag(self, *names: str) -> bool:
        """Return whether any of the options in `names` is present."""
        return any(option in names for option, _ in self.pairs)

    @cached_property
    def properties(self) -> dict[str, str]:
        """The properties as spark-submit will resolve them: environment, then files, `--conf` and named options."""
        properties = {
            "spark.master": os.environ.get("MASTER") or "local",
            "spark.submit.deployMode": os.environ.get("DEPLOY_MODE") or "client",
        }
        for path in self._list_property_files():
            properties.update(_PROPERTY_LINE.findall(path.read_text("latin-1")))
        for option, value in self.pairs:
            if option in ("--conf", "-c"):
                key, _, property_value = value.partition("=")
                properties[key] = property_value
        return properties | {
            PROPERTY_BY_OPTION[option]: value for option, value in self.pairs if option in PROPERTY_BY_OPTION
        }

    def append_path(self, option: str, path: str) -> list[str]:
        """Return the comma-separated `option` with `path` added, since spark-submit keeps only its last occurrence."""
        paths = self.properties.get(PROPERTY_BY_OPTION[option])
        return [option, f"{paths},{path}" if paths else path]

    def to_argv(self) -> list[str]:
        """Return the options to pass on to spark-submit."""
        argv = []
        for option, value in self.pairs:
            if option in FLAGS_WITHOUT_VALUE:
                argv.append(option)
            elif option != ENVIRONMENT_OPTION:
                argv += [option, value]
        return argv

    def _list_property_files(self) -> list[Path]:
        """Return the existing files that spark-submit reads, in ascending order of precedence."""
        properties_file = self.get_value("--properties-file")
        paths = []
        if not properties_file or self.has_flag("--load-spark-defaults"):
            paths.append(Path(os.environ.get("SPARK_CONF_DIR") or find_spark_home() / "conf", "spark-defaults.conf"))
        if properties_file:
            paths.append(Path(properties_file))
        return [path for path in paths if path.is_file()]


def split_command_line(argv: list[str]) -> tuple[SparkOptions, list[str]]:
    """Split `argv` into the spark-submit options, and the job's name with its arguments."""
    pairs = []
    remaining = list(argv)
    while remaining and remaining[0].startswith("-") and remaining[0] not in ("--help", "-h", "--version"):
        option, separator, value = remaining.pop(0).partition("=")
        if remaining and not separator and option not in FLAGS_WITHOUT_VALUE:
            value = remaining.pop(0)
        pairs.append((option, value))
    return SparkOptions(pairs), remaining


def find_spark_home() -> Path:
    """Return SPARK_HOME, else the Spark inside the pyspark package, else that of the spark-submit on PATH."""
    pyspark_spec = importlib.util.find_spec("pyspark")
    if os.environ.get("SPARK_HOME"):
        directory = Path(os.environ["SPARK_HOME"])
    elif pyspark_spec and pyspark_spec.origin:
        directory = Path(pyspark_spec.origin).parent
    else:
        directory = Path(shutil.which("spark-submit") or "/bin/spark-submit").resolve().parents[1]
    if not (directory / "bin/spark-submit").exists():
        raise UserError(f"{directory} has no bin/spark-submit: correct SPARK_HOME, or unset it and install pyspark.")
    return directory
