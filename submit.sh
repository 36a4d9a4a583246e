#!/usr/bin/env bash
# Run a job through spark-submit:  ./submit.sh [spark-submit options] JOB [arguments]
set -euo pipefail
here=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)

# The driver's Python: the one named, else this checkout's, else one that has the packages, else a new environment.
python=${PYSPARK_DRIVER_PYTHON:-${PYSPARK_PYTHON:-}}
if ! command -v "$python" >/dev/null; then
    python=$here/.venv/bin/python
    if [ ! -e "$here/.venv/installed" ]; then
        if python3 -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ["pyspark", "xgboost", "pydantic"])))'; then
            python=python3
        else
            make --silent --no-print-directory -C "$here" install >&2
        fi
    fi
fi
PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m sparkcf.cli.submit "$here/jobs" "$@"
