"""Airflow imports this in every component of a chaos run."""

import os
import sys

from tests.support.loopback import refuse_other_hosts

sys.addaudithook(refuse_other_hosts)

if os.environ.get("CHAOS_STOCK"):
    from gcloud.aio.bigquery import bigquery

    # The stock trigger cancels through this client, which wants the emulator's address without a scheme.
    bigquery.init_api_root = lambda _: (True, f"{os.environ['BIGQUERY_EMULATOR_HOST']}/bigquery/v2")
