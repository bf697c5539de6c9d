"""What ``doctor`` makes of a bucket and a connection, and the commands that mend them."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.buckets import BucketSettings
    from airflow_iceberg_provider.model.ids import ConnectionId
    from airflow_iceberg_provider.model.uris import GcsUri

OK, WARNING, PROBLEM = "ok", "warning", "problem"

_DUAL_REGIONS = {
    "asia1": ("asia-northeast1", "asia-northeast2"),
    "eur4": ("europe-north1", "europe-west4"),
    "eur5": ("europe-west1", "europe-west2"),
    "eur7": ("europe-west2", "europe-west3"),
    "eur8": ("europe-west3", "europe-west6"),
    "nam4": ("us-central1", "us-east1"),
}
# The region that BigQuery counts as colocated with each of its multi-regions, and how the others there are named.
_MULTI_REGIONS = {"us": ("us-central1", ("us-",)), "eu": ("europe-west4", ("europe-",))}


@dataclass(frozen=True)
class Finding:
    check: str
    level: str
    detail: str
    commands: tuple[str, ...] = ()


def command(*words: object) -> str:
    return shlex.join(map(str, words))


def make_bucket(name: str, location: str, project: str) -> str:
    options = (f"--project={project}", f"--location={location}", "--uniform-bucket-level-access")
    return command("gcloud", "storage", "buckets", "create", f"gs://{name}", *options)


def make_connection(connection: ConnectionId) -> str:
    place = (f"--project_id={connection.project}", f"--location={connection.location}")
    return command("bq", "mk", "--connection", "--connection_type=CLOUD_RESOURCE", *place, connection.name)


def grant(bucket: str, member: str, role: str) -> str:
    binding = (f"--member={member}", f"--role={role}")
    return command("gcloud", "storage", "buckets", "add-iam-policy-binding", f"gs://{bucket}", *binding)


def placement(name: str, bucket: BucketSettings, dataset_location: str, new_bucket: str) -> Finding:
    location, wanted = bucket.location.lower(), dataset_location.lower()
    regions = {region.lower() for region in bucket.regions or _DUAL_REGIONS.get(location, (location,))}
    home, continent = _MULTI_REGIONS.get(wanted, (wanted, ()))
    where = f"{name} is in {' and '.join(bucket.regions) or bucket.location}"
    if regions & {wanted, home}:
        return Finding("bucket", OK, f"{where}.")
    where += f", but the dataset is in {dataset_location}."
    if any(region.startswith(continent) for region in regions):
        return Finding("bucket", WARNING, f"{where} BigQuery may refuse that, or charge for transfer.", (new_bucket,))
    return Finding("bucket", PROBLEM, where, (new_bucket,))


def unsupported_settings(bucket: BucketSettings, folder: GcsUri, new_bucket: str) -> Iterator[Finding]:
    """What stands in the way of a managed table in ``folder``. ``new_bucket`` is the command that makes another."""

    def found(level: str, detail: str, flag: str | None) -> Finding:
        update = ("gcloud", "storage", "buckets", "update", f"gs://{folder.bucket}", flag)
        return Finding("bucket settings", level, detail, (command(*update) if flag else new_bucket,))

    unsupported = "which managed tables do not support."
    if bucket.versioning:
        yield found(PROBLEM, f"Object versioning is on, {unsupported}", "--no-versioning")
    if bucket.retention_locked:
        yield found(PROBLEM, f"It has a locked retention policy, {unsupported} Use another bucket.", None)
    elif bucket.retention_policy:
        yield found(PROBLEM, f"It has a retention policy, {unsupported}", "--clear-retention-period")
    if bucket.object_retention:
        yield found(PROBLEM, f"Object retention is on for good, {unsupported} Use another bucket.", None)
    if bucket.default_hold:
        detail = "New objects are put on hold, so BigQuery cannot delete the files that it replaces."
        yield found(PROBLEM, detail, "--no-default-event-based-hold")
    if bucket.object_acls:
        detail = f"It allows object ACLs, {unsupported} Switching them off ends any access that they give."
        yield found(WARNING, detail, "--uniform-bucket-level-access")
    if any(folder.name.startswith(prefix) or prefix.startswith(folder.name) for prefix in bucket.expiring_prefixes):
        detail = f"A lifecycle rule can delete the table's files in {folder}. Narrow the rule, or use another bucket."
        yield found(PROBLEM, detail, None)
