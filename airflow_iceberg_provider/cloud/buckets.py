"""A bucket's settings and access rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from google.cloud.storage import Client

from airflow_iceberg_provider.cloud.calls import TIMEOUT, Clients

if TYPE_CHECKING:
    from airflow_iceberg_provider.cloud.session import Cloud

_ONCE: dict[str, Any] = {"retry": None, "timeout": TIMEOUT}
# Lifecycle conditions that only a replaced or deleted version of an object can meet.
_NONCURRENT = {"numNewerVersions", "daysSinceNoncurrentTime", "noncurrentTimeBefore"}


@dataclass(frozen=True)
class BucketSettings:
    location: str
    # The regions of a configurable dual-region, whose ``location`` names only the continent.
    regions: tuple[str, ...]
    versioning: bool
    object_acls: bool
    retention_policy: bool
    retention_locked: bool
    object_retention: bool
    default_hold: bool
    # What lifecycle rules delete from. A rule for the whole bucket gives the empty prefix.
    expiring_prefixes: tuple[str, ...]


class Bucket:
    def __init__(self, cloud: Cloud, name: str) -> None:
        self.name = name
        self._clients = Clients(lambda: Client(cloud.project, cloud.credentials))

    def settings(self) -> BucketSettings:
        bucket = self._clients.call(f"read bucket {self.name}", lambda c: c.get_bucket(self.name, **_ONCE))
        deletions = [rule["condition"] for rule in bucket.lifecycle_rules if rule["action"]["type"] == "Delete"]
        live = [rule for rule in deletions if rule.get("isLive", True) and not _NONCURRENT & rule.keys()]
        return BucketSettings(
            location=bucket.location,
            regions=tuple(bucket.data_locations or ()),
            versioning=bucket.versioning_enabled,
            object_acls=not bucket.iam_configuration.uniform_bucket_level_access_enabled,
            retention_policy=bool(bucket.retention_period),
            retention_locked=bool(bucket.retention_policy_locked),
            object_retention=bucket.object_retention_mode == "Enabled",
            default_hold=bool(bucket.default_event_based_hold),
            expiring_prefixes=tuple(prefix for rule in live for prefix in rule.get("matchesPrefix") or [""]),
        )

    def missing_permissions(self, permissions: Sequence[str]) -> list[str]:
        """Those that the caller lacks."""
        held = self._clients.call(
            f"test the permissions on bucket {self.name}",
            lambda c: c.bucket(self.name).test_iam_permissions(list(permissions), **_ONCE),
        )
        return [permission for permission in permissions if permission not in held]

    def roles_of(self, member: str) -> set[str]:
        """The roles that the bucket's own policy grants without a condition. Its project's may grant more."""
        policy = self._clients.call(
            f"read the access policy of bucket {self.name}",
            lambda c: c.bucket(self.name).get_iam_policy(requested_policy_version=3, **_ONCE),
        )
        return {rule["role"] for rule in policy.bindings if member in rule["members"] and not rule.get("condition")}
