"""The `demo` job."""

import tempfile
from dataclasses import replace

from sparkcf.cli.arguments import Arguments
from sparkcf.cli.commands.evaluation import to_job_result
from sparkcf.cli.commands.result import JobResult
from sparkcf.demo.runner import run_demo
from sparkcf.engine.context import Context
from sparkcf.io.filesystem import LocalPath
from sparkcf.job_context import open_output


def run_demo_job(arguments: Arguments, context: Context) -> JobResult:
    """Run the demo in `context`. Its files are kept only if `arguments` has an output directory."""
    if arguments.output:
        with open_output(arguments.output, arguments.overwrite, (), context) as directory:
            demo = run_demo(directory, context)
            demo.write(directory, context)
        closing_line = f"Open {arguments.output.rstrip('/')}/report.html for the charts."
    else:
        with tempfile.TemporaryDirectory(prefix="sparkcf-") as temporary_directory:
            demo = run_demo(LocalPath(temporary_directory), context)
        closing_line = (
            "Nothing was kept: pass --output DIR for the shop's tables, the model, its lists and report.html."
        )
    return replace(to_job_result(demo.evaluation), text=f"\n{demo}\n\n{closing_line}")
