"""Gives Airflow a key file, and looks for it and its tokens wherever Airflow keeps text."""

import json
from urllib.parse import parse_qs

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.chaos.checks import leaks
from tests.support.cluster import AIRFLOW_3, AIRFLOW_3_4

EMAIL = "chaos@local.iam.gserviceaccount.com"
_TASK_DATA = ("xcom_v2", "rtif_v2") if AIRFLOW_3_4 else ("xcom", "rendered_task_instance_fields")
_TABLES = (*_TASK_DATA, "trigger", "task_instance", "serialized_dag", "log")


class Credentials:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.key = sandbox.service_account_key(EMAIL) | {"private_key": _short_key()}
        extra = {"keyfile_dict": json.dumps(self.key), "project": sandbox.project}
        connection = {"conn_type": "google_cloud_platform", "extra": extra}
        self.environment = {"AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT": json.dumps(connection)}
        self._triggers = set()

    def note_triggers(self, cluster):
        """A trigger's row goes when it fires, so these are collected all along."""
        self._triggers |= {row.text for row in cluster.query("SELECT t::text AS text FROM trigger t")}

    def find(self, cluster):
        tokens = set()
        for request in self.sandbox.requests:
            if request.operation == "token":
                tokens.update(parse_qs(request.body.decode())["assertion"])
            elif request.identity:
                tokens.add(request.headers["authorization"].removeprefix("Bearer "))
        if not (tokens and self._triggers):
            return ["there was no token or no trigger row to look at"]
        # Single lines of the key, since its line ends may be escaped. Of a signed token, the signature.
        secrets = {*self.key["private_key"].splitlines()[2:-2:3], *(token[-60:] for token in tokens)}
        return leaks(self._texts(cluster), secrets)

    def _texts(self, cluster):
        yield "trigger rows", "\n".join(self._triggers)
        yield "XComs", repr(cluster.xcoms())
        for table in (*_TABLES, *["asset_event"] * AIRFLOW_3):
            yield (
                f"table {table}",
                "\n".join(row.text for row in cluster.query(f"SELECT t::text AS text FROM {table} t")),
            )
        for path in (cluster.home / "logs").rglob("*"):
            if path.is_file():
                yield str(path.relative_to(cluster.home)), path.read_text(errors="replace")


def _short_key():
    """Each task validates its key, which at the usual length takes a tenth of its time."""
    key = rsa.generate_private_key(public_exponent=65537, key_size=1024)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
