"""Airflow connections for catalogs, and Google identities whose tokens come from the sandbox."""

import json

from requests.adapters import HTTPAdapter

KEY_HOLDER = "key-holder@local.iam.gserviceaccount.com"
DELEGATE = "delegate@local.iam.gserviceaccount.com"
TARGET = "target@local.iam.gserviceaccount.com"


def add_connection(monkeypatch, conn_id, conn_type="generic", **fields):
    monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": conn_type, **fields}))
    return conn_id


def add_key_connection(monkeypatch, sandbox, folder):
    """Adds the connection `keyed`, and gives its key."""
    key = sandbox.service_account_key(KEY_HOLDER)
    (folder / "key.json").write_text(json.dumps(key))
    add_connection(monkeypatch, "keyed", "google_cloud_platform", extra={"key_path": str(folder / "key.json")})
    send = HTTPAdapter.send

    # google-auth has no variable for the address of IAM.
    def send_iam_to_sandbox(adapter, request, **options):
        request.url = request.url.replace("https://iamcredentials.googleapis.com", sandbox.url)
        return send(adapter, request, **options)

    monkeypatch.setattr(HTTPAdapter, "send", send_iam_to_sandbox)
    return key
