"""An Airflow 3 DAG that loads a package every hour. It has not been run under Airflow."""

import json
import shlex
import subprocess
from datetime import UTC, datetime, timedelta

from airflow.exceptions import AirflowFailException
from airflow.sdk import DAG, task

COMMAND = "nightload run -c /etc/nightload/shop.toml --json"
# A wrong set-up and a gap need a person, so a retry would only delay the alarm.
FINAL_EXIT_CODES = (2, 3)


def load() -> object:
    """Returns the run's bounds and counts, for later tasks to read."""
    done = subprocess.run(shlex.split(COMMAND), capture_output=True, text=True, check=False)
    print(done.stderr)
    if done.returncode in FINAL_EXIT_CODES:
        raise AirflowFailException(done.stderr)
    done.check_returncode()
    return json.loads(done.stdout)


with DAG(
    "shop_warehouse",
    schedule="@hourly",
    start_date=datetime(2027, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
):
    task(load, retries=3, retry_delay=timedelta(minutes=2))()
